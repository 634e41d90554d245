//! A pull in flight, and how its answers are put back into the caller's order.

use std::sync::Arc;

use sateen_model::{Parameter, Part, Precision, Purpose};
use sateen_wire::{Parcel, ServerStub};

use crate::handle::Handle;
use crate::route::Route;
use crate::scatter::{Message, Outgoing};
use crate::waiting::Pending;
use crate::{Error, Result};

/// Values that are being fetched, from [`Table::prefetch`](crate::Table::prefetch) or
/// [`Dense::prefetch`](crate::Dense::prefetch). Dropping it cancels the pull.
///
/// In a sync trainer, the values are those of the step in which the pull began, whenever they are
/// read. Otherwise they reflect at least the pushes that this connection had made by then.
#[must_use = "dropping a prefetch cancels it"]
pub struct Prefetch {
    /// Keeps the connection open while the pull is in flight.
    _handle: Arc<Handle>,
    parameter: Arc<Parameter>,
    /// The parts that were requested: keys without values.
    parts: Arc<[Part]>,
    /// Where each id's row is in the parts. `None` for a dense tensor.
    route: Option<Arc<Route>>,
    arrivals: Pending<Arrival>,
    /// The answers so far. They are kept, so that a wait can be repeated.
    arrived: Vec<Arrival>,
    missing: usize,
    failure: Option<Error>,
}

/// One message's answer: the indices of its parts, and their values.
type Arrival = (Vec<usize>, Vec<f32>);

impl Prefetch {
    pub(crate) fn start(
        handle: &Arc<Handle>,
        parameter: &Arc<Parameter>,
        parts: &Arc<[Part]>,
        transfer: Precision,
        route: Option<Arc<Route>>,
    ) -> Result<Self> {
        let reading = handle.begin_read(parameter)?;
        let step = reading.as_ref().map_or(0, |reading| reading.step);
        let (parameter, parts) = (parameter.clone(), parts.clone());
        let (sent_parameter, sent_parts) = (parameter.clone(), parts.clone());
        let arrivals = handle.network.stream(async move |session, arrived| {
            let call =
                async |server: &ServerStub, parcel: &Parcel<&Part>| server.pull(parcel).await;
            let purpose = &Purpose::default();
            let outgoing = Outgoing {
                parameter: &sent_parameter,
                parts: &sent_parts,
                step,
                transfer,
                purpose,
            };
            let done = |Message { places, .. }, values| drop(arrived.send(Ok((places, values))));
            if let Err(error) = session.scatter(outgoing, call, done).await {
                drop(arrived.send(Err(error)));
            }
            drop(reading);
        });
        let (missing, arrived) = (parts.len(), Vec::new());
        let _handle = handle.clone();
        Ok(Self { _handle, parameter, parts, route, arrivals, arrived, missing, failure: None })
    }

    fn len(&self) -> usize {
        let of_rows = |route: &Arc<Route>| route.ids.len() * self.parameter.width();
        self.route.as_ref().map_or(self.parameter.dense_len(), of_rows)
    }

    /// Waits for the values, and returns them as `pull` would.
    pub fn wait(&mut self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.len()];
        self.wait_into(&mut values).map(|()| values)
    }

    /// As [`Self::wait`], into a buffer of the values' size.
    pub fn wait_into(&mut self, to: &mut [f32]) -> Result<()> {
        let (expected, given) = (self.len(), to.len());
        if given != expected {
            let wrong = format!("expected {expected} values, got {given}");
            return Err(Error::refused(self.parameter.invalid(wrong)));
        }
        while self.missing > 0 {
            let arrival = self.receive()?;
            self.arrived.push(arrival);
        }
        let Some(route) = &self.route else {
            self.arrived.iter().for_each(|arrival| self.copy_slices(arrival, to));
            return Ok(());
        };
        let (mut by_place, dim) = (vec![&[][..]; self.parts.len()], self.parameter.width());
        for (places, values) in &self.arrived {
            let mut rest = &values[..];
            for &place in places {
                (by_place[place], rest) = rest.split_at(self.parts[place].keys.len() * dim);
            }
        }
        route.spread(&by_place, dim, to);
        Ok(())
    }

    /// Copies a dense tensor's parts as they arrive, and keeps none.
    pub(crate) fn stream_slices(mut self, to: &mut [f32]) -> Result<()> {
        while self.missing > 0 {
            let arrival = self.receive()?;
            self.copy_slices(&arrival, to);
        }
        Ok(())
    }

    fn copy_slices(&self, (places, values): &Arrival, to: &mut [f32]) {
        let mut rest = &values[..];
        for &key in places.iter().flat_map(|&place| &self.parts[place].keys) {
            let (range, slice) = (self.parameter.slice(key), rest);
            rest = &slice[range.len()..];
            to[range.clone()].copy_from_slice(&slice[..range.len()]);
        }
    }

    fn receive(&mut self) -> Result<Arrival> {
        let arrived = self.failure.clone().map_or_else(|| self.arrivals.wait(), Err);
        let checked = arrived.and_then(|(places, values)| {
            let size = |&place: &usize| self.parameter.values_of(&self.parts[place].keys);
            if places.iter().map(size).sum::<usize>() != values.len() {
                let wrong = format!("{}: a server sent a wrong number of values", self.parameter);
                return Err(Error::Failed(wrong));
            }
            self.missing -= places.len();
            Ok((places, values))
        });
        self.failure = checked.as_ref().err().filter(|&why| *why != Error::Interrupted).cloned();
        checked
    }
}
