//! The pieces that a trainer gets.

use parking_lot::Mutex;
use pyo3::prelude::*;
use sateen_client::{self as client, Piece};

use crate::calls::Unforked;

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Pieces(Unforked<Mutex<Taken>>);

struct Taken {
    pieces: client::Pieces,
    count: u64,
    last: Option<Piece>,
}

impl Pieces {
    pub(crate) fn new(pieces: client::Pieces) -> Self {
        Self(Unforked::new(Taken { pieces, count: 0, last: None }.into()))
    }

    fn take_by(
        &self,
        py: Python<'_>,
        given: u64,
        take: impl Fn(&mut client::Pieces) -> Result<Option<Piece>, client::Error> + Send + Sync,
    ) -> PyResult<Option<(u64, u64, u64)>> {
        self.0.call_alone(py, |taken| {
            if taken.count == given {
                taken.last = take(&mut taken.pieces)?;
                taken.count += u64::from(taken.last.is_some());
            }
            Ok(taken.last.as_ref().map(|it| (it.epoch, it.records.start, it.records.end)))
        })
    }
}

#[pymethods]
impl Pieces {
    /// The epoch, start and end of the piece after the first `given`. Python does the counting, as
    /// `KeyboardInterrupt` can lose an answer, and moving on would finish that piece unread.
    fn take(
        &self,
        py: Python<'_>,
        given: u64,
        is_ahead: bool,
    ) -> PyResult<Option<(u64, u64, u64)>> {
        self.take_by(py, given, |it| if is_ahead { it.take_ahead() } else { it.next().transpose() })
    }

    fn take_mid_step(&self, py: Python<'_>, given: u64) -> PyResult<Option<(u64, u64, u64)>> {
        self.take_by(py, given, client::Pieces::take_mid_step)
    }

    /// Finishes the first `count` pieces.
    fn finish(&self, py: Python<'_>, count: u64) -> PyResult<()> {
        self.0
            .call_alone(py, |it| it.pieces.finish_all_but(it.count.saturating_sub(count) as usize))
    }

    fn set_epochs(&self, py: Python<'_>, epochs: u64) -> PyResult<()> {
        self.0.call_alone(py, |taken| {
            taken.pieces.set_epochs(epochs);
            Ok(())
        })
    }

    fn rewind(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call_alone(py, |taken| {
            taken.pieces.rewind();
            Ok(())
        })
    }
}
