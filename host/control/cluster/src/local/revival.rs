//! Decides whether, and after what pause, a shim restarts its master.

use std::time::Duration;

use sateen_model::Backoff;

use crate::Exit;

/// The exit status of a master that has lost its leadership, which is no failure of its own.
pub const GIVES_WAY: i32 = 75;
/// The least time between two starts, so that a master that cannot run does not spin the CPU.
const SHORTEST_LIFE: Duration = Duration::from_millis(100);
const BACKOFF: Backoff = Backoff::from_millis(100, 5000);
/// A failure after running for this long is not part of a crash loop.
const STEADY: Duration = Duration::from_secs(60);
/// The most failures in one crash loop. They take about half a minute.
const MAX_FAILURES: u32 = 12;

#[derive(Default)]
pub(super) struct RestartPolicy {
    failures: u32,
}

impl RestartPolicy {
    /// The pause before the next start, or `None` if the master is not to be restarted.
    pub(super) fn after(&mut self, exit: &Exit, life: Duration) -> Option<Duration> {
        if life >= STEADY {
            self.failures = 0;
        }
        let rest = SHORTEST_LIFE.saturating_sub(life);
        match exit {
            _ if exit.is_success() => None,
            // Losing the lead or being killed says nothing about whether the master can run.
            Exit::Status { code: GIVES_WAY, .. } => Some(rest),
            Exit::Signal(signal) if *signal == rustix::process::Signal::KILL.as_raw() => Some(rest),
            _ => {
                self.failures += 1;
                (self.failures < MAX_FAILURES).then(|| BACKOFF.after(self.failures - 1))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_failures_in_a_row_end_a_master() {
        let (mut revival, status) =
            (RestartPolicy::default(), |code| Exit::Status { code, last_words: None });
        for exit in [Exit::Signal(9), status(GIVES_WAY)].iter().cycle().take(100) {
            assert_eq!(revival.after(exit, Duration::from_secs(1)), Some(Duration::ZERO));
        }
        let pauses = std::iter::from_fn(|| revival.after(&status(1), Duration::ZERO));
        let pauses = Vec::from_iter(pauses.map(|pause| pause.as_millis()));
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 5000, 5000, 5000, 5000, 5000]);
        assert_eq!(revival.after(&status(1), STEADY), Some(SHORTEST_LIFE));
        assert_eq!(revival.after(&status(0), Duration::ZERO), None);
    }
}
