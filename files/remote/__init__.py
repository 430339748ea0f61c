"""Object stores and the Hub, through fsspec. The rest of Bertforge reaches them through `files/stores.py`."""
