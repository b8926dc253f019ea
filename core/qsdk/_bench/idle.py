import time


def wait_until_idle(limit: float = 0.5) -> None:
    """Thread pools spin for a while after their last job, which would slow whichever library comes next."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return
