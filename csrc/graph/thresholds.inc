// Every number that a verdict depends on. C++ has them in `thresholds::`, and Python in `_native.thresholds`.
// A name that ends in _S is in seconds, and one that ends in _STALLS in multiples of --stall-after.

// Shares of a core. A thread that uses the first is not stuck itself. One that uses the second is at work, and so may
// be about to end any other thread's wait.
THRESHOLD(OWN_SHARE, 0.01)
THRESHOLD(WORK_SHARE, 0.05)
// Waking to poll, or to ask for the GIL, runs for microseconds at a time. Such turns count only above BUSY_SHARE.
THRESHOLD(REAL_TURN_S, 300e-6)
THRESHOLD(BUSY_SHARE, 0.3)
// On a crowded machine a worker gets little CPU, but it is found runnable in this many samples without having slept.
THRESHOLD(STARVED_SAMPLES, 3)
// More than a heartbeat's log lines.
THRESHOLD(WORK_BYTES_PER_S, 16384)
// Children that have ended used more CPU than one wake-up could be charged.
THRESHOLD(REAPED_CPU_S, 0.015)
// A server, or a thread or process that a framework keeps for itself, works only above these. The share includes the
// time for which it waits for a CPU. Dask's housekeeping alone can take 0.15.
THRESHOLD(SERVICE_SHARE, 0.7)
THRESHOLD(SERVICE_BYTES_PER_S, 1 << 20)
// A turn of a loop that takes no more CPU than this is a poll's, however many of them there are.
THRESHOLD(SPIN_TURN_S, 1e-3)
// A stack dump wakes every thread, so wake-ups within this time of each other count as one.
THRESHOLD(STACK_DUMP_S, 1.0)

// A thread that has done no work for this long is taken to be waiting for whatever it is blocked in.
THRESHOLD(QUIET_STALLS, 0.25)
// A timeout, sleep or alarm that is no longer than this is waited out, since the program may count on it.
THRESHOLD(PATIENCE_STALLS, 10)
// The same for the sleep of a native library's own thread. A longer one is taken for the first turn of a health check.
THRESHOLD(NATIVE_PATIENCE_STALLS, 5)
// The time that a thread gets to wake after its deadline, and the time by which a timer may follow the wait it is for.
THRESHOLD(WAKING_S, 1.0)
// A sleep that is longer than this was not meant to end.
THRESHOLD(ENDLESS_SLEEP_S, 365 * 86400)
// A thread that wants the GIL asks for it every 5 ms.
THRESHOLD(GIL_TRY_S, 0.05)
// A thread that asks this often whether a stream has finished is doing nothing else.
THRESHOLD(SPIN_POLLS_PER_S, 5000)

// A job has a rhythm after this many steps, and has lost it after this many times its longest gap between two.
THRESHOLD(RHYTHM_STEPS, 5)
THRESHOLD(RHYTHM_GAPS, 4)

// A death explains a wait that began up to this long after it.
THRESHOLD(DEATH_EXPLAINS_S, 60)
// Workers that die at one line this often, for each place in their pool, are being replaced in vain.
THRESHOLD(CRASHES_A_WORKER, 3)
// How long a library gets to finish or fail a collective by itself, where the records cannot say that it will not.
THRESHOLD(COLLECTIVE_GRACE_S, 0.75)
// Ranks load libraries as they start, and again as they connect inside the wait, where work is not told from spinning.
THRESHOLD(CONNECT_S, 15)

// Any longer gap between two looks means that the watcher was paused, most likely with the job.
THRESHOLD(LONGEST_GAP_S, 2)
// A node can drop out of the graph between the tries of a timed wait, and so can the wait without its incident ending.
THRESHOLD(FORGET_AFTER_S, 5)
THRESHOLD(RETRY_GRACE_S, 1)
// The job's own watchdog thread knows less than a watcher does, so its word counts for this much at most.
THRESHOLD(VOUCHED_STALLS, 0.5)
// How long the interpreter's exit waits for ops that make no progress.
THRESHOLD(EXIT_PATIENCE_S, 5)
