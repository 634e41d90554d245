//! Keeps a resumed job from training if its trainers' model does not fit the checkpoint.

use sateen_model::{Refusal, Review, Trainer};

use super::{Handled, Roster, Shared};

impl Roster {
    /// Returns `None` if the trainer may end its step. While a parameter seems to be renamed, the
    /// trainer waits until all have come as far, since another may yet open the old name.
    pub(super) fn check_model(&mut self, trainer: Trainer, ended: u64) -> Option<Handled> {
        let Shared { barrier, catalog, .. } = &mut self.shared;
        let suspicion = catalog.likely_renames()?;
        let member = barrier.current(trainer).ok().filter(|it| it.progress.ended < ended)?;
        let is_news = !std::mem::replace(&mut member.is_held_up, true);
        if !barrier.have_all_come_to(ended) {
            return Some(Ok((is_news, None)));
        }
        Some(Err(Refusal::Failed(self.refusal.insert(suspicion).clone())))
    }

    pub(super) fn review(&self) -> Review {
        let Shared { barrier, catalog, queues, has_noted_pieces, has_pushed, .. } = &self.shared;
        let has_handed_out = queues.values().any(|queue| queue.has_handed_out);
        let finished = queues.iter().find(|(_, queue)| queue.was_asked && !has_handed_out);
        let at_the_end = || barrier.is_over().then(|| catalog.likely_renames())?;
        Review {
            step: barrier.step(),
            trainers: barrier.ended(),
            amendments: barrier.amendments.saturating_add(barrier.is_amending().into()),
            new: catalog.new.iter().cloned().collect(),
            unused: catalog.unused.iter().cloned().collect(),
            refusal: self.refusal.clone().or_else(at_the_end),
            finished_pieces: finished
                .filter(|_| !has_noted_pieces && !has_pushed)
                .map(|(name, _)| name.clone()),
        }
    }
}
