import time

from stt_lib.support.progress import make_progress_bar


def test_a_bar_does_not_count_the_wait_for_its_first_result(monkeypatch):
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    with make_progress_bar("Sampling", 100, "captions") as bar:
        bar._time = time.time
        for wait in 600, 10:
            clock[0] += wait
            bar.update(10)
        assert "20/100 [00:10<01:20" in str(bar)
