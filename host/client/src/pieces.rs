//! Ranges of records, handed out on demand.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use sateen_model::{Hand, Reply};
use sateen_protocol::Taking;

use crate::handle::Handle;
use crate::timesheet::Task;
use crate::{Error, Result};

/// Some records of one pass over the data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The number of the pass, from 0.
    pub epoch: u64,
    /// The records' numbers, from 0.
    pub records: Range<u64>,
}

/// The pieces that this trainer gets, from [`Job::pieces`](crate::Job::pieces).
///
/// Iteration ends when all pieces are finished, or this trainer [is
/// leaving](crate::Job::is_leaving). Before it waits for a piece, it ends any step that has pushes.
/// After [`Error::Interrupted`] or [`Error::Full`], the next call goes on waiting.
///
/// Dropping it leaves its unfinished pieces with this trainer, whose next `Pieces` of that name
/// yields them first.
pub struct Pieces {
    handle: Arc<Handle>,
    pieces: sateen_model::Pieces,
    /// The unfinished pieces, in the order in which they were taken.
    held: VecDeque<u64>,
    asked: Option<Taking>,
    is_over: bool,
}

impl Pieces {
    pub(crate) fn open(handle: &Arc<Handle>, pieces: sateen_model::Pieces) -> Result<Self> {
        handle.trainer()?;
        pieces.count().map_err(Error::refused)?;
        Ok(Self {
            handle: handle.clone(),
            pieces,
            held: VecDeque::new(),
            asked: None,
            is_over: false,
        })
    }

    /// Takes a piece without finishing any, for a trainer that reads ahead. While any is
    /// unfinished it does not wait, so `None` means only that no other is free now. The iterator's
    /// `next` finishes them all.
    pub fn take_ahead(&mut self) -> Result<Option<Piece>> {
        self.take_another(false)
    }

    /// As [`Self::take_ahead`], for a trainer that needs more records before it can take its step.
    /// If it has been scaled away, it leaves instead, and its unfinished pieces go to others.
    pub fn take_mid_step(&mut self) -> Result<Option<Piece>> {
        self.take_another(true)
    }

    fn take_another(&mut self, may_leave: bool) -> Result<Option<Piece>> {
        if self.held.is_empty() {
            return self.take();
        }
        let number =
            self.tell(Hand { kept: self.held.clone().into(), may_leave, ..Hand::after(None) })?;
        Ok(number.map(|number| self.hold(number)))
    }

    /// Finishes the pieces that were taken, except for the last `kept`.
    pub fn finish_all_but(&mut self, kept: usize) -> Result<()> {
        while self.held.len() > kept {
            self.tell(Hand { wants_more: false, ..Hand::after(self.held.front().copied()) })?;
            self.held.pop_front();
        }
        Ok(())
    }

    /// Goes on to this number of passes, with the pieces that it has taken ahead.
    pub fn set_epochs(&mut self, epochs: u64) {
        (self.pieces.epochs, self.is_over) = (epochs, false);
    }

    /// Has the unfinished pieces come again, from their beginning.
    pub fn rewind(&mut self) {
        self.held.clear();
    }

    fn hold(&mut self, number: u64) -> Piece {
        self.held.push_back(number);
        let (epoch, records) = self.pieces.locate(number);
        Piece { epoch, records }
    }

    fn ask(&self, hand: Hand) -> Result<Taking> {
        self.handle.wait(self.handle.client.take(&self.pieces, hand))
    }

    /// Makes a request that need not wait for other trainers, and that can be repeated.
    fn tell(&mut self, hand: Hand) -> Result<Option<u64>> {
        self.asked = None;
        match self.handle.wait(self.ask(hand)?.reply())? {
            Reply::Piece { number, .. } => Ok(number),
            _ => Ok(None),
        }
    }

    fn take(&mut self) -> Result<Option<Piece>> {
        let handle = self.handle.clone();
        let _timed = handle.timesheet.time(Task::Push);
        self.finish_all_but(1)?;
        while !self.is_over {
            let hand = Hand::after(self.held.front().copied());
            let mut asked = self.asked.take().map_or_else(|| self.ask(hand), Ok)?;
            match self.handle.wait(asked.reply()) {
                Ok(Reply::Piece { number, .. }) => {
                    self.held.clear();
                    self.is_over = number.is_none();
                    return Ok(number.map(|number| self.hold(number)));
                }
                Ok(Reply::Dismissed(_)) => self.is_over = true,
                Ok(_) => self.handle.step()?,
                Err(error) => {
                    self.asked = (error == Error::Interrupted).then_some(asked);
                    return Err(error);
                }
            }
        }
        Ok(None)
    }
}

impl Iterator for Pieces {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        let taken = self.take();
        self.is_over |= taken
            .as_ref()
            .is_err_and(|error| !matches!(error, Error::Interrupted | Error::Full(_)));
        taken.transpose()
    }
}
