"""A sweep that the released commit left unfinished resumes on Ray."""

from support import format_1


def test_an_unfinished_sweep_resumes_without_repeating_a_trial(tmp_path):
    format_1.extract_fixtures(tmp_path, "data", "space", "unfinished-sweep", "finished-sweep")
    sweep_directory = tmp_path / "unfinished-sweep"
    *finished_trials, running_trial = format_1.read_json(sweep_directory / "sweep.json")["trials"]
    assert [trial["status"] for trial in finished_trials] == ["finished"] * 3  # the shared stages and two trials
    assert running_trial["status"] == "running"

    with format_1.force_cpu_float32():
        summary = format_1.run_tune(tmp_path, "unfinished-sweep")

    trials = format_1.read_json(sweep_directory / "sweep.json")["trials"]
    expected_trials = format_1.read_json(tmp_path / "finished-sweep/sweep.json")["trials"]
    assert trials[:3] == finished_trials  # including their durations, which a repeated trial would change
    assert trials[3]["values"] == running_trial["values"]
    assert trials[3]["outcomes"]["0"]["steps"] == expected_trials[3]["outcomes"]["0"]["steps"]
    assert [trial["status"] for trial in trials] == ["finished"] * len(expected_trials)
    assert [row["trial"] for row in summary["trials"]] == [1, 2, 3]
    descriptions = format_1.describe_files(sweep_directory)  # may list further files, such as TensorBoard logs
    for name, expected_keys in format_1.describe_files(tmp_path / "finished-sweep").items():
        assert descriptions[name] == expected_keys, name
