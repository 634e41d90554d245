//! An owner's copying of its shard to a learner.

use sateen_model::{Epoch, Extent, ServerId};

use super::Log;

/// A learner is sent more of the shard once it is fewer than this many bytes behind.
const LEARNER_APPETITE: u64 = 64 << 10;

pub(super) struct LearnerCopy {
    pub(super) learner: ServerId,
    pub(super) since: Epoch,
    /// The log offsets at which the copy begins and ends, once they are known.
    pub(super) start: Option<u64>,
    pub(super) end: Option<u64>,
}

impl Log {
    /// Whether a learner is ready for more of the shard.
    pub(crate) fn is_lesson_due(&self) -> bool {
        self.awaited.is_empty()
            && self.learner_copy.as_ref().is_some_and(|LearnerCopy { learner, end, .. }| {
                let has = self.peers.get(learner).copied().flatten();
                end.is_none() && has.is_none_or(|has| has.received + LEARNER_APPETITE > self.end)
            })
    }

    /// Adds the learner to the log's peers. Returns false if it has joined already.
    pub(crate) fn begin_learner_copy(&mut self) -> bool {
        let Some(learner_copy) = self.learner_copy.as_mut().filter(|it| it.start.is_none()) else {
            return false;
        };
        learner_copy.start = Some(self.end);
        self.peers
            .insert(learner_copy.learner, Some(Extent { whole: self.end, received: self.end }));
        true
    }

    /// Records that the whole shard is in the log. From then on, updates wait for the learner.
    pub(crate) fn end_lesson(&mut self) {
        self.learner_copy.iter_mut().for_each(|learner_copy| learner_copy.end = Some(self.end));
    }

    /// The epoch of the learner's attempt, once the learner could take over. All backups must have
    /// come as far, since the learner could not give them the log before its own start.
    pub(crate) fn caught_up(&self) -> Option<Epoch> {
        let learner_copy = self.learner_copy.as_ref()?;
        (self.shared(None) >= learner_copy.end?).then_some(learner_copy.since)
    }
}
