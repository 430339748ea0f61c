"""Prints the language reference that ships with Python as JSON lines, a topic a line."""

import json
import re
from pydoc_data.topics import topics

for topic in topics.values():
    paragraphs = (" ".join(paragraph.split()) for paragraph in topic.split("\n\n"))
    # Heading underlines and table borders are not language.
    prose = [paragraph for paragraph in paragraphs if not re.search(r"[-=*~]{4}", paragraph)]
    print(json.dumps({"text": "\n".join(prose)}))
