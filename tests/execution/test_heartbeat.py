import time

from texbias.execution.heartbeat import BackgroundCall


def test_heartbeats_continue_during_progress_and_stop_during_a_hang():
    def run_until_third_heartbeat():
        while len(heartbeats) < 3:
            time.sleep(0.013)
            time.sleep(0.017)
        raise ArithmeticError

    heartbeats, call = [], BackgroundCall(run_until_third_heartbeat)
    for heartbeat in call.iterate_heartbeats():
        heartbeats.append(heartbeat)
    assert isinstance(call.future.exception(), ArithmeticError)
    hanging_call = BackgroundCall(lambda: time.sleep(0.7))
    assert len(list(hanging_call.iterate_heartbeats())) <= 3  # as it starts, sleeps and ends
