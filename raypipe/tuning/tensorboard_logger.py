"""Log each trial's parameters and metrics for TensorBoard's hyperparameter view."""

import logging
import time
from contextlib import closing

from tensorboardX.proto.api_pb2 import Status
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData, SessionEndInfo, SessionStartInfo
from tensorboardX.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from raypipe.errors import Failure, InputError
from raypipe.storage import filesystem
from raypipe.tuning.record import SweepDirectory, SweepRecord, Trial
from raypipe.tuning.writer import format_parameter

logger = logging.getLogger(__name__)


class TensorBoardLogger:
    """Writes a directory for each trial, with an event file for each run, because S3 cannot append.

    Tune's own logger writes to the experiment's temporary directory, starts anew when a sweep resumes, and logs
    parameters only when a trial ends. This one works from the record, so it also logs the runs of earlier attempts.
    """

    def __init__(self, record: SweepRecord, directory: SweepDirectory) -> None:
        self._record = record
        self._log_directory = directory.tensorboard_directory
        self._written_uris = {file.uri for file in filesystem.list_files(self._log_directory)}
        # TensorBoard gives each parameter one type, and its filters hide the trials whose value has another.
        self._value_types = {key: self._infer_value_type(key) for key in record.space.search}

    def write_new_runs(self) -> None:
        """Write the results and failures that have no event file yet. After an error, the next call retries."""
        try:
            for trial in self._record.trials:
                for rung in _list_ended_rungs(trial):
                    if (uri := self._get_event_uri(trial, rung)) not in self._written_uris:
                        _write_events(uri, self._build_summaries(trial, rung), step=rung)
                        self._written_uris.add(uri)
        except (Failure, InputError) as error:
            logger.warning("The TensorBoard events were not written: %s", error)

    def remove_runs(self) -> None:
        """Remove the event files of the record's trials."""
        for trial in self._record.trials:
            filesystem.remove_directory(f"{self._log_directory}/{trial.name}")

    def _get_event_uri(self, trial: Trial, rung: int) -> str:
        return f"{self._log_directory}/{trial.name}/events.out.tfevents.{rung}"

    def _infer_value_type(self, key: str) -> type:
        values = (self._record.plan.config.get_value(key), *self._record.space.search[key].boundary_values)
        types = {type(value) for value in values}
        if types == {bool}:
            return bool
        return float if types <= {int, float} else str

    def _build_summaries(self, trial: Trial, rung: int) -> list[Summary]:
        record = self._record
        summaries = [_build_hparams_summary("session_start_info", self._build_session_start(trial))]
        if result := trial.outcomes.get(rung):
            metrics = {**result.get_scalar_metrics(), "length": record.rungs[rung]}
            if rung == 0:
                metrics["first_score"] = record.get_score(result)
            summaries += [scalar(name, value) for name, value in metrics.items()]
        if result is None or rung == record.top_rung:
            status = Status.Value("STATUS_SUCCESS" if result else "STATUS_FAILURE")
            summaries.append(_build_hparams_summary("session_end_info", SessionEndInfo(status=status)))
        return summaries

    def _build_session_start(self, trial: Trial) -> SessionStartInfo:
        # TensorBoard shows a row for each group, with the mean over its sessions: here, over the seeds.
        session_start = SessionStartInfo(group_name=f"trial-{trial.number}")
        for key, value in self._record.get_parameters(trial).items():
            if self._value_types[key] is bool:
                session_start.hparams[key].bool_value = value
            elif self._value_types[key] is float:
                session_start.hparams[key].number_value = value
            else:
                session_start.hparams[key].string_value = format_parameter(value)
        return session_start


def _list_ended_rungs(trial: Trial) -> list[int]:
    """Return the rungs at which `trial` has a result or failed. The shared stages have no parameters to log."""
    if trial.is_shared:
        return []
    return [*trial.outcomes, trial.rung] if trial.status == "failed" else list(trial.outcomes)


def _build_hparams_summary(field_name: str, message: SessionStartInfo | SessionEndInfo) -> Summary:
    content = HParamsPluginData(**{field_name: message}).SerializeToString()
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="hparams", content=content))
    return Summary(value=[Summary.Value(tag=f"_hparams_/{field_name}", metadata=metadata)])


def _write_events(uri: str, summaries: list[Summary], step: int) -> None:
    with filesystem.atomic_write(uri) as temporary_path, closing(RecordWriter(str(temporary_path))) as writer:
        for summary in summaries:
            writer.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
