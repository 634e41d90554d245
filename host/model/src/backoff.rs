//! The pauses between the attempts at something that keeps failing.

use std::time::Duration;

/// Exponential backoff: each pause is twice as long as the last, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub const fn from_millis(first: u64, longest: u64) -> Self {
        Self { next: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    pub fn pause(&mut self) -> Duration {
        let following = self.after(1);
        std::mem::replace(&mut self.next, following)
    }

    /// The pause after `earlier` previous pauses, for a caller that stores its own count.
    pub fn after(self, earlier: u32) -> Duration {
        self.next.saturating_mul(2u32.saturating_pow(earlier)).min(self.longest)
    }
}
