import pytest

from texbias import Recipe
from texbias.execution.messages import Task, WorkerReport
from texbias.execution.task_queue import TaskQueue


def create_tasks(count, **fields):
    return [Task(f"{fields}{seed}", Recipe(seed=seed), "data", str(fields)) for seed in range(count)]


def test_trial_fills_the_slots_from_one_group_and_leaves_work_for_other_trials():
    queue = TaskQueue(create_tasks(7) + create_tasks(5, arch="alexnet"))
    first_tasks = queue.pop_tasks(trial_count=1)
    queue.record_duration(first_tasks, seconds=600, slot_count=4)
    assert [len(first_tasks), *(len(queue.pop_tasks(count)) for count in (1, 9, 1, 1))] == [1, 4, 1, 1, 1]


def test_trial_size_grows_for_short_runs():
    queue, sizes = TaskQueue(create_tasks(40)), []
    while tasks := queue.pop_tasks(trial_count=1):
        queue.record_duration(tasks, seconds=0.25 * len(tasks), slot_count=1)
        sizes.append(len(tasks))
    assert sizes == [1, 2, 4, 8, 8, 8, 8, 1]


def test_only_a_single_task_trial_consumes_retries():
    queue, tasks = TaskQueue([]), create_tasks(2)
    assert queue.retry_tasks(tasks, "crashed")
    assert [queue.pop_tasks(1), queue.pop_tasks(1)] == [tasks[:1], tasks[1:]]
    assert [queue.retry_tasks(tasks[:1], "crashed") for _ in range(3)] == [True, True, False]


def test_progress_resets_the_lost_worker_count():
    queue, tasks = TaskQueue([]), create_tasks(1)
    for step in range(1, 30):
        assert queue.retry_tasks(tasks, "lost")
        queue.record_resume(tasks[0].key, step)
    assert [queue.retry_tasks(tasks, "lost") for _ in range(9)] == [True] * 8 + [False]


@pytest.mark.parametrize(
    ("ready_count", "slot_count", "ending_count", "expected_count"),
    [(20, 4, 0, 3), (3, 4, 0, 2), (20, 1, 0, 0), (20, 1, 1, 1), (1, 1, 1, 0)],
)
def test_running_trial_is_extended_up_to_an_equal_share(
    ready_count, slot_count, ending_count, expected_count
):
    queue = TaskQueue(create_tasks(2 + ready_count))
    (task,), _ = queue.pop_tasks(2), queue.pop_tasks(2)
    report = WorkerReport([], slot_count, ending_count=ending_count)
    assert (
        len(queue.pop_additional_tasks(task, report, own_count=1, total_count=2, trial_count=2))
        == expected_count
    )


def test_trial_is_not_extended_with_another_group_or_after_a_retry():
    queue, report = TaskQueue(create_tasks(2) + create_tasks(3, arch="alexnet")), WorkerReport([], 8)
    (task,) = queue.pop_tasks(1)
    assert len(queue.pop_additional_tasks(task, report, 1, 1, 1)) == 1
    queue.retry_tasks(tasks := queue.pop_tasks(1), "crashed")
    assert queue.pop_tasks(1) == tasks and not queue.pop_additional_tasks(tasks[0], report, 1, 1, 1)
