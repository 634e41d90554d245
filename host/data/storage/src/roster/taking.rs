//! Answers a trainer that asks for its next piece.

use std::collections::BTreeSet;

use sateen_model::{Cursor, Hand, Refusal, Reply, Take};

use super::barrier::Participation;
use super::queue::Queue;
use super::{Handled, Roster, Shared};

/// The most sets of pieces in one job. A program may name one for each epoch.
const MAX_QUEUES: usize = 4096;

impl Roster {
    pub(super) fn take(
        &mut self,
        Take { trainer, turn, pieces, hand, has_pushed }: &Take,
    ) -> Handled {
        let Hand { done, kept, wants_more, may_leave } = hand;
        let (Shared { barrier, queues, .. }, id) = (&mut self.shared, trainer.id);
        let (count, member) = (pieces.count()?, barrier.current(*trainer)?);
        let (before, step) = ((member.part, member.turn), member.progress.ended);
        match member.part {
            Participation::Gone => return Ok((false, Some(Reply::Dismissed(step)))),
            // A trainer that is restarted after it has finished asks again.
            Participation::Finished => {
                return Ok((false, Some(Reply::Piece { number: None, step })));
            }
            Participation::Active | Participation::Idle => {}
        }
        let invalid = |why: String| Refusal::Invalid(format!("pieces `{}`: {why}", pieces.name));
        if *turn < member.turn.max(1) {
            return Err(invalid("a later request has come".into()));
        }
        if queues.len() >= MAX_QUEUES && !queues.contains_key(&pieces.name) {
            return Err(invalid(format!("a job can have {MAX_QUEUES} sets of pieces")));
        }
        if *wants_more && kept.len() >= Hand::MAX_KEPT {
            return Err(invalid(format!("a trainer can take {} ahead", Hand::MAX_KEPT)));
        }
        let fresh =
            Cursor { size: pieces.size, piece: pieces.piece, next: 0, again: BTreeSet::new() };
        let was_asked = queues.get(&pieces.name).map(|queue| queue.was_asked);
        let queue = queues.entry(pieces.name.clone()).or_insert(Queue::new(fresh));
        let Cursor { size, piece, .. } = queue.cursor;
        if (size, piece) != (pieces.size, pieces.piece) {
            return Err(invalid(format!(
                "they began with size={size} and piece={piece}, which cannot change; for new data, run the job with `--warm-start`, or use another name"
            )));
        }

        member.turn = *turn;
        let is_done = done.is_some_and(|it| queue.move_on(id, it, has_pushed.then_some(step)));
        let (held, stays) = (queue.held_by(id, kept).filter(|_| *wants_more), !member.is_dismissed);
        let number = held.or_else(|| (stays && *wants_more).then(|| queue.hand_out(id, count))?);
        let is_at_rest = number.is_none() && queue.is_at_rest(count);
        let is_news = is_done || held != number || was_asked != Some(queue.was_asked);
        let reply = if number.is_some() || (stays && *wants_more && is_at_rest) {
            barrier.activate(id);
            let step = barrier.member(id).progress.ended;
            barrier.may_go_on(step).then_some(Reply::Piece { number, step })
        } else if !(*wants_more && (kept.is_empty() || (*may_leave && !stays))) {
            Some(Reply::Piece { number: None, step })
        } else if *has_pushed {
            Some(Reply::EndStepFirst)
        } else if stays {
            member.part = Participation::Idle;
            None
        } else {
            self.set_aside(id, Participation::Gone);
            Some(Reply::Dismissed(step))
        };
        let has_changed = is_news || before != (self.shared.barrier.member(id).part, *turn);
        self.membership_changes += u64::from(has_changed && number.is_none());
        Ok((has_changed, reply))
    }
}
