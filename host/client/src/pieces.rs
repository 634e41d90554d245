//! Ranges of records, handed out on demand.

use std::ops::Range;
use std::sync::Arc;

use sateen_model::Reply;
use sateen_protocol::Taking;

use crate::handle::Handle;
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
/// Dropping it leaves the current piece with this trainer, whose next `Pieces` of that name yields
/// it first.
pub struct Pieces {
    handle: Arc<Handle>,
    pieces: sateen_model::Pieces,
    held: Option<u64>,
    asked: Option<Taking>,
    is_over: bool,
}

impl Pieces {
    pub(crate) fn open(handle: &Arc<Handle>, pieces: sateen_model::Pieces) -> Result<Self> {
        handle.trainer()?;
        pieces.count().map_err(Error::refused)?;
        Ok(Self { handle: handle.clone(), pieces, held: None, asked: None, is_over: false })
    }

    fn ask(&self) -> Result<Taking> {
        self.handle.wait(self.handle.client.take(&self.pieces, self.held))
    }

    fn take(&mut self) -> Result<Option<Piece>> {
        while !self.is_over {
            let mut asked = self.asked.take().map_or_else(|| self.ask(), Ok)?;
            match self.handle.wait(asked.reply()) {
                Ok(Reply::Piece { number, .. }) => {
                    (self.held, self.is_over) = (number, number.is_none());
                    let located = number.map(|number| self.pieces.locate(number));
                    return Ok(located.map(|(epoch, records)| Piece { epoch, records }));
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
