//! The safety checks that the simulator turns off, one at a time, to show that it would notice.
//! Without the feature `switches`, which only the simulator asks for, none can be turned off.

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "switches"), allow(unreachable_pub))]
pub enum Safeguard {
    /// A shard ignores a duplicate push.
    Duplicates,
    /// A holder refuses an owner that was superseded.
    Fencing,
    /// A learner is sent the updates that come while a shard is copied to it.
    CatchUp,
    /// A shard tells a follower its revision only once the follower has all its changes.
    WholeSteps,
}

#[cfg(feature = "switches")]
thread_local! {
    static OFF: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

#[cfg(feature = "switches")]
impl Safeguard {
    /// Turns one safeguard off in this thread, or none.
    pub fn turn_off(safeguard: Option<Self>) {
        OFF.set(safeguard);
    }

    pub(crate) fn is_off(self) -> bool {
        OFF.get() == Some(self)
    }
}

#[cfg(not(feature = "switches"))]
impl Safeguard {
    pub(crate) const fn is_off(self) -> bool {
        false
    }
}
