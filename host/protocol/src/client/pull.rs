//! A pull in flight, and where its values gather.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use sateen_model::{Parameter, Precision, Refusal};
use tokio::sync::Notify;

use super::packing::Transfer;
use super::{Error, ReadGuard, Result};
use crate::{Intent, Keys, until};

/// The caller's end of a pull. Dropping it cancels the pull.
pub struct Pull(Arc<Shared>);

/// The courier's end of a pull, which fails if this is dropped early.
pub(super) struct PullInFlight(Arc<Shared>);

struct Shared {
    parameter: Arc<Parameter>,
    keys: Arc<Keys>,
    precision: Precision,
    step: u64,
    /// Whether `rows` began as those of the step before.
    is_refresh: bool,
    is_cancelled: AtomicBool,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// A table's rows, in the order of the keys.
    rows: Vec<f32>,
    /// A dense tensor's values from each answer, with the places of their parts. They are kept
    /// apart, so that the caller can take each while it is in the cache.
    arrivals: Vec<(Vec<usize>, Vec<f32>)>,
    /// The number of parts that have not arrived.
    missing: usize,
    failure: Option<Error>,
    reading: Option<ReadGuard>,
}

impl State {
    fn outcome(&self) -> Option<Result<()>> {
        self.failure.clone().map(Err).or((self.missing == 0).then_some(Ok(())))
    }
}

impl Pull {
    pub(super) fn new(
        parameter: &Arc<Parameter>,
        keys: &Arc<Keys>,
        precision: Precision,
        reading: Option<ReadGuard>,
        earlier: Option<Vec<f32>>,
    ) -> (Self, PullInFlight) {
        let (step, missing) = (reading.as_ref().map_or(0, |it| it.step), keys.spans.len());
        let (is_refresh, rows) = (earlier.is_some(), earlier.unwrap_or_default());
        let state = State { rows, arrivals: vec![], missing, failure: None, reading };
        let (parameter, keys, changed) = (parameter.clone(), keys.clone(), Notify::new());
        let shared = Arc::new(Shared {
            parameter,
            keys,
            precision,
            step,
            is_refresh,
            is_cancelled: false.into(),
            state: state.into(),
            changed,
        });
        (Self(shared.clone()), PullInFlight(shared))
    }

    /// The same pull anew. It takes over this one's rows if they are of the step before.
    pub(super) fn again(&self, reading: Option<ReadGuard>) -> (Self, PullInFlight) {
        let Shared { parameter, keys, precision, step, state, .. } = &*self.0;
        let follows = reading.as_ref().is_some_and(|it| it.step == step + 1);
        let earlier = (follows && state.lock().missing == 0).then(|| self.take_rows());
        Self::new(parameter, keys, *precision, reading, earlier.filter(|it| !it.is_empty()))
    }

    pub(super) fn parameter(&self) -> &Parameter {
        &self.0.parameter
    }

    pub fn has_failed(&self) -> bool {
        self.0.state.lock().failure.is_some()
    }

    /// Waits for all values.
    pub async fn arrived(&self) -> Result<()> {
        until(&self.0.changed, || self.0.state.lock().outcome()).await
    }

    /// Lends a table's rows, in the order of the keys, once they have [arrived](Self::arrived).
    pub fn with_rows<T>(&self, read: impl FnOnce(&[f32]) -> T) -> T {
        read(&self.0.state.lock().rows)
    }

    /// As [`Self::with_rows`], but leaves none.
    pub fn take_rows(&self) -> Vec<f32> {
        std::mem::take(&mut self.0.state.lock().rows)
    }

    /// Copies the slices of a dense tensor that have arrived to their places in `to`.
    pub fn copy_slices(&self, to: &mut [f32]) {
        self.0.copy_slices(&self.0.state.lock().arrivals, to);
    }

    /// Copies a dense tensor's slices to `to` as they arrive, and keeps none.
    pub async fn stream_slices(self, to: &mut [f32]) -> Result<()> {
        let probe = || {
            let mut state = self.0.state.lock();
            let (arrivals, outcome) = (std::mem::take(&mut state.arrivals), state.outcome());
            drop(state);
            self.0.copy_slices(&arrivals, to);
            outcome
        };
        until(&self.0.changed, probe).await
    }
}

impl Shared {
    fn copy_slices(&self, arrivals: &[(Vec<usize>, Vec<f32>)], to: &mut [f32]) {
        for (places, values) in arrivals {
            let mut rest = &values[..];
            for &key in places.iter().flat_map(|&place| self.keys.part(place, &[]).keys) {
                let range = self.parameter.slice(key);
                to[range.clone()]
                    .copy_from_slice(rest.split_off(..range.len()).unwrap_or_default());
            }
        }
    }

    /// Stores the values of all keys of the parts at `places`. `None` if those are not `bytes`.
    fn fill(&self, state: &mut State, places: &[usize], mut bytes: &[u8]) -> Option<()> {
        let Self { parameter, keys, precision, .. } = self;
        let ranges = places.iter().map(|&place| keys.spans[place].values.clone());
        let count: usize = ranges.clone().map(|range| range.len()).sum();
        (bytes.len() == count * precision.bytes()).then_some(())?;
        if !parameter.is_table() {
            state.arrivals.push((places.to_vec(), precision.decode(bytes)?));
            return Some(());
        }
        state.rows.resize(keys.values(), 0.0);
        for range in ranges {
            let own = bytes.split_off(..range.len() * precision.bytes())?;
            precision.decode_into(own, &mut state.rows[range]);
        }
        Some(())
    }

    /// As [`Self::fill`], with the answer to a refresh.
    fn patch(&self, rows: &mut [f32], places: &[usize], bytes: &[u8]) -> Option<()> {
        let width = self.parameter.width();
        let row_bytes = width * self.precision.bytes();
        let (changed, values) = bytes.split_at(bytes.len() / (4 + row_bytes) * 4);
        (values.len() == changed.len() / 4 * row_bytes).then_some(())?;
        let mut spans = places.iter().map(|&place| self.keys.spans[place].keys.clone());
        // The keys of the part that is reached, and the number of keys in the parts before it.
        let (mut span, mut first) = (0..0, 0);
        for (&place, row) in changed.as_chunks().0.iter().zip(values.chunks_exact(row_bytes)) {
            let place = u32::from_le_bytes(place) as usize;
            while place >= first + span.len() {
                (first, span) = (first + span.len(), spans.next()?);
            }
            let key = span.start + place.checked_sub(first)?;
            self.precision.decode_into(row, &mut rows[key * width..][..width]);
        }
        Some(())
    }

    /// Ends the pull, which fails unless all of it has arrived.
    fn end(&self, error: Error) {
        let mut state = self.state.lock();
        if state.missing > 0 {
            state.failure.get_or_insert(error);
        }
        let reading = state.reading.take();
        drop((state, reading));
        self.changed.notify_waiters();
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        self.0.is_cancelled.store(true, Relaxed);
        self.0.end(Error::Closed);
    }
}

impl PullInFlight {
    pub(super) fn transfer(&self) -> Transfer<'_> {
        let Shared { parameter, keys, precision, step, is_refresh, is_cancelled, .. } = &*self.0;
        let step = *step;
        let intent = if *is_refresh { Intent::Refresh { step } } else { Intent::Pull { step } };
        Transfer {
            parameter,
            precision: *precision,
            intent,
            keys,
            values: &[],
            is_cancelled: Some(is_cancelled),
        }
    }

    /// Takes the values of the parts at `places`.
    pub(super) fn arrive(
        &self,
        places: &[usize],
        bytes: &[u8],
    ) -> std::result::Result<(), Refusal> {
        let Shared { parameter, is_refresh, state, changed, .. } = &*self.0;
        let mut state = state.lock();
        if state.failure.is_some() {
            return Ok(());
        }
        let taken = match () {
            () if !bytes.is_empty() && !bytes.as_ptr().cast::<f32>().is_aligned() => None,
            () if *is_refresh => self.0.patch(&mut state.rows, places, bytes),
            () => self.0.fill(&mut state, places, bytes),
        };
        let wrong = || format!("{parameter}: a server sent a wrong number of values");
        taken.ok_or_else(|| Refusal::Failed(wrong()))?;
        state.missing -= places.len();
        let reading = (state.missing == 0).then(|| state.reading.take());
        drop((state, reading));
        changed.notify_waiters();
        Ok(())
    }

    pub(super) fn settle(self, outcome: Result<()>) {
        outcome.err().into_iter().for_each(|error| self.0.end(error));
    }
}

impl Drop for PullInFlight {
    fn drop(&mut self) {
        self.0.end(Error::Closed);
    }
}
