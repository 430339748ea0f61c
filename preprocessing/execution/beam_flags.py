"""Checking `runner_options`. Beam itself drops a flag that it has no use for, and says nothing."""

import argparse
import logging

from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners import create_runner
from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.transforms.environments import DockerEnvironment

from bertforge.files.errors import UserError

log = logging.getLogger(__name__)

_SET_BY_KEYS = ("--runner", "--direct_num_workers")
_FOR_JOB_SERVERS = (
    pipeline_options.PortableOptions,
    pipeline_options.JobServerOptions,
    pipeline_options.FlinkRunnerOptions,
    pipeline_options.SparkRunnerOptions,
    pipeline_options.PrismRunnerOptions,
)


def _unknown(flags: list[str], left_out: tuple[type, ...] = ()) -> list[str]:
    """Those that none of Beam's groups of options takes."""
    parser = pipeline_options._BeamArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    for group in PipelineOptions.__subclasses__():
        if group not in left_out:
            group._add_argparse_args(parser)
    try:
        return parser.parse_known_args(flags)[1]
    except argparse.ArgumentError as error:
        raise UserError(f"runner_options: {error}. Mend that flag, or leave it out.") from None


def _check_environment(name: str, runner: PortableRunner, options: PipelineOptions) -> None:
    if options.view_as(PortableOptions).environment_type:
        return
    environment = runner.default_environment(options)
    if getattr(environment, "container_image", None) == DockerEnvironment.default_docker_image():
        raise UserError(
            f"runner={name} would start its workers in Beam's own Docker image, which has neither Bertforge nor your "
            "files. Add --environment_type to runner_options: LOOPBACK for a job server on this machine, or else "
            "PROCESS, EXTERNAL or DOCKER with an --environment_config."
        )


def asks_for_local_workers(name: str, flags: list[str]) -> bool:
    """Beam would serve those from ports that are open to the network, so runner=local takes its place."""
    mode = PipelineOptions(flags).view_as(pipeline_options.DirectOptions).direct_running_mode
    return mode != "in_memory" and isinstance(create_runner(name), FnApiRunner | SwitchingDirectRunner)


def check_flags(name: str, flags: list[str]) -> None:
    """`name` is the value of `runner`."""
    if name == "dask":
        import apache_beam.runners.dask.dask_runner  # noqa: F401  # it declares Dask's flags
    if name in ("local", "dask"):
        unused = _unknown(flags, _FOR_JOB_SERVERS)
        unused += [flag for flag in flags if flag.partition("=")[0] in _SET_BY_KEYS]
    else:
        runner, unused = create_runner(name), _unknown(flags)
        if isinstance(runner, PortableRunner):
            _check_environment(name, runner, PipelineOptions(flags))
            return  # its job server may know more flags than Beam's Python does
    if unused:
        log.warning("runner=%s has no use for %s in runner_options. Leave that out.", name, " ".join(unused))
