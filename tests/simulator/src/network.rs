//! Carries calls to servers: late, out of order, twice or not at all.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use sateen_model::{Refusal, ServerId};
use sateen_protocol::CallError;

use crate::Event;
use crate::runtime::{MS, Process, count, now, one_in, pick, random, sleep};
use crate::server::Server;
use crate::waiting::Notify;
use crate::world::World;

/// What a call has the server do.
pub(crate) trait Handler<T>:
    AsyncFn(&Rc<Server>) -> Result<T, Refusal> + Clone + 'static
{
}
impl<T, F: AsyncFn(&Rc<Server>) -> Result<T, Refusal> + Clone + 'static> Handler<T> for F {}

/// One message in so many meets each fate. 0 is none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Odds {
    late: u64,
    dropped: u64,
    duplicated: u64,
}

impl Odds {
    pub(crate) fn pick() -> Self {
        let odds = || pick([0, 15, 60, 300]).unwrap_or_default();
        Self { late: odds(), dropped: odds(), duplicated: odds() }
    }
}

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) odds: Cell<Odds>,
    /// Two sets of processes, and the time until which all between them is held back.
    partitions: RefCell<Vec<([u64; 2], u64)>>,
}

impl Network {
    pub(crate) fn part(&self, sides: [u64; 2], time: u64) {
        let partitions = &mut *self.partitions.borrow_mut();
        partitions.retain(|&(_, until)| until > now());
        partitions.push((sides, now() + time));
    }

    /// The time that a message takes.
    pub(crate) fn transit(&self, from: &Process, to: &Process) -> u64 {
        let parts = |[one, other]: [u64; 2]| one & from.bit != 0 && other & to.bit != 0;
        let partitions = self.partitions.borrow();
        let between = partitions.iter().filter(|&&([a, b], _)| parts([a, b]) || parts([b, a]));
        let held = between.map(|(_, until)| until.saturating_sub(now())).max().unwrap_or(0);
        held + if one_in(self.odds.get().late) { long_time() } else { random(50..500) }
    }
}

/// Up to a second, and as often about a millisecond as about a hundred.
pub(crate) fn long_time() -> u64 {
    random(1..MS << random(0..11))
}

struct Answer<T> {
    outcome: Cell<Option<Result<T, Refusal>>>,
    is_final: Cell<bool>,
    came: Notify,
}

/// A server that dies drops it, which breaks the connection.
struct Answering<T>(Rc<Answer<T>>);

impl<T> Drop for Answering<T> {
    fn drop(&mut self) {
        self.0.is_final.set(true);
        self.0.came.notify();
    }
}

fn lost() -> CallError {
    CallError::Lost("the connection was closed".into())
}

/// One attempt. A server that is paused answers when it wakes.
pub(crate) async fn call<T: 'static>(
    world: &World,
    from: &Process,
    to: ServerId,
    handler: impl Handler<T>,
) -> Result<T, CallError> {
    let (network, odds) = (&world.network, world.network.odds.get());
    count(Event::Call);
    let Some(server) = world.server(to) else {
        sleep(random(50..500)).await;
        return Err(lost());
    };
    let deliver = |delay, answering: Option<Answering<T>>| {
        let (own, handler) = (server.clone(), handler.clone());
        let time = delay + network.transit(from, &server.process);
        server.process.spawn(async move {
            sleep(time).await;
            let outcome = handler(&own).await;
            answering.inspect(|it| it.0.outcome.set(Some(outcome)));
        });
    };
    if one_in(odds.duplicated) {
        count(Event::Duplicated);
        deliver(long_time(), None);
    }
    if one_in(odds.dropped) {
        count(Event::Dropped);
        if one_in(2) {
            deliver(0, None);
        }
        sleep(random(50..5 * MS)).await;
        return Err(lost());
    }
    let (outcome, is_final, came) = Default::default();
    let answer = Rc::new(Answer { outcome, is_final, came });
    deliver(0, Some(Answering(answer.clone())));
    answer.came.until(|| answer.is_final.get().then_some(())).await;
    sleep(network.transit(&server.process, from)).await;
    Ok(answer.outcome.take().ok_or_else(lost)??)
}
