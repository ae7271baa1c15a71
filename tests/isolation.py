"""Run many jobs in a child process, so that one that crashes or hangs is counted and the rest still run."""

import gc
import multiprocessing
import signal


def run_isolated(function, jobs, seconds, crashed):
    """Yield each job with `function(job)`, or with `crashed(reason)` if it killed its process or used up its time."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(function, jobs[done:], seconds, sender), daemon=True)
        child.start()
        sender.close()
        try:
            while done < len(jobs):
                yield jobs[done], receiver.recv()
                done += 1
        except EOFError:
            child.join()
            code = child.exitcode
            yield jobs[done], crashed(signal.strsignal(-code) if code < 0 else f"exit status {code}")
            done += 1
        finally:
            child.kill()
            child.join()


def _work(function, jobs, seconds, sender):
    gc.freeze()  # Collections would otherwise walk, and so copy, all that the parent has imported.
    for job in jobs:
        signal.alarm(seconds)  # With no handler, this ends even a loop in native code.
        sender.send(function(job))
