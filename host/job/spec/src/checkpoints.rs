//! When a job saves checkpoints automatically, and which of them it keeps.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The shortest pause of [`Period::Automatic`], and so about the work that a server's death loses.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5 * 60);
/// Automatic saves take at most one part in this many of the job's time.
const SAVING_SHARE: u32 = 20;
/// How many periodic checkpoints are kept by default. The second is in case the first is damaged.
const PERIODIC_KEPT: usize = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoints {
    /// The checkpoints' folder, as an absolute path. `None` keeps them in the job's state folder.
    pub dir: Option<PathBuf>,
    /// How many checkpoints are kept in that folder; see [`Self::surplus`].
    pub keep: Option<u32>,
    /// `None` saves only at the end, and on request.
    pub period: Option<Period>,
    /// How many saves can be incremental, before the next full one.
    pub increments: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    /// The job file names no period; see [`Self::automatic_pause`].
    Automatic,
    Time(Duration),
    Steps(u64),
}

impl Period {
    /// The pause after a save that `took` this long.
    pub fn automatic_pause(took: Duration) -> Duration {
        SHORTEST_PAUSE.max(took * (SAVING_SHARE - 1))
    }
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self { dir: None, keep: None, period: Some(Period::Automatic), increments: 0 }
    }
}

impl Checkpoints {
    /// The value of `keep` that removes nothing.
    pub const ALL: u32 = u32::MAX;

    /// The indexes of the checkpoints to remove. `are_periodic` has an entry for each checkpoint
    /// that the run may remove, newest first, beginning with the one that it has just saved.
    pub fn surplus(&self, are_periodic: &[bool], has_completed: bool) -> Vec<usize> {
        let keep = self.keep.map_or(usize::MAX, |keep| keep as usize);
        let has_own_period = matches!(self.period, Some(Period::Time(_) | Period::Steps(_)));
        if self.keep == Some(Self::ALL) || (has_own_period && self.keep.is_some()) {
            return (keep..are_periodic.len()).collect();
        }
        // Periodic saves that nobody asked for must not displace a finished model, and neither must
        // the saves of a run that has not completed.
        let (periodic, others): (Vec<_>, Vec<_>) =
            (0..are_periodic.len()).partition(|&place| are_periodic[place]);
        let (most_others, room) = if has_completed {
            (keep, keep.saturating_sub(others.len()))
        } else {
            (usize::MAX, keep)
        };
        let periodic = periodic.into_iter().skip(PERIODIC_KEPT.min(room));
        periodic.chain(others.into_iter().skip(most_others)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_pause_is_five_minutes_unless_saving_would_take_over_a_twentieth() {
        let pause = |took| Period::automatic_pause(Duration::from_secs(took)).as_secs();
        assert_eq!([0, 15, 16, 100].map(pause), [300, 300, 304, 1900]);
    }

    #[test]
    fn automatic_saves_displace_no_finished_model() {
        let staying = |keep, period, kinds: &str, has_completed| {
            let policy = Checkpoints { keep, period: Some(period), ..Checkpoints::default() };
            let are_periodic = Vec::from_iter(kinds.chars().map(|kind| kind == 'p'));
            let surplus = policy.surplus(&are_periodic, has_completed);
            String::from_iter(
                kinds.char_indices().map(|(at, it)| if surplus.contains(&at) { '-' } else { it }),
            )
        };
        let (automatic, steps) = (Period::Automatic, Period::Steps(10));
        assert_eq!(staying(None, automatic, "pKppKp", false), "pKp-K-");
        assert_eq!(staying(None, steps, "KpppKK", true), "Kpp-KK");
        assert_eq!(staying(Some(1), automatic, "ppKK", false), "p-KK");
        assert_eq!(staying(Some(3), automatic, "KppKKK", true), "K--KK-");
        assert_eq!(staying(Some(3), automatic, "KppK", true), "Kp-K");
        assert_eq!(staying(Some(3), steps, "pppKK", false), "ppp--");
        assert_eq!(staying(Some(Checkpoints::ALL), automatic, "ppppK", false), "ppppK");
    }
}
