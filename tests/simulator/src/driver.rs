//! Gives the protocol virtual time, and links that go through the simulated network.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::Duration;

use sateen_model::{Append, Appended, Feed, Refusal, ServerId};
use sateen_protocol::{Answered, Call, CallError, Driver, Frame, Link, Maps, pack, unpack};
use serde::de::DeserializeOwned;

use crate::network::{Handler, call};
use crate::runtime::{Process, now, one_in, random, sleep};
use crate::server::Server;
use crate::world::World;

pub(crate) type Router = sateen_protocol::Router<Simulated>;

/// One thread of a process.
#[derive(Clone)]
pub(crate) struct Simulated {
    pub(crate) world: Rc<World>,
    pub(crate) process: Rc<Process>,
    /// Whether its links go to a server's serving threads, as all but the master's do.
    pub(crate) is_for_bulk: bool,
}

impl Simulated {
    pub(crate) fn router(self) -> Router {
        Router::new(self, Maps::new(Refusal::StaleMap))
    }

    pub(crate) fn link(&self, to: ServerId) -> Wire {
        let thread = self.is_for_bulk.then(|| random(0..self.world.job.threads) as usize);
        Wire { from: self.clone(), to, thread }
    }
}

impl Driver for Simulated {
    type Link = Wire;

    async fn connect(&self, server: ServerId, _: &str) -> Result<Wire, CallError> {
        Ok(self.link(server))
    }

    fn now(&self) -> Duration {
        Duration::from_micros(now())
    }

    async fn sleep(&self, time: Duration) {
        sleep(time.as_micros() as u64).await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.process.spawn(task);
    }
}

/// A link to one thread of a server. Calls are encoded as on a real one, but keep no order.
pub(crate) struct Wire {
    from: Simulated,
    to: ServerId,
    thread: Option<usize>,
}

fn failed(error: impl ToString) -> Refusal {
    Refusal::Failed(error.to_string())
}

impl Wire {
    pub(crate) async fn run<T: 'static>(&self, handler: impl Handler<T>) -> Result<T, CallError> {
        call(&self.from.world, &self.from.process, self.to, handler).await
    }
}

impl Link for Wire {
    async fn call<T: DeserializeOwned>(&self, call: &Call<'_>) -> Result<T, CallError> {
        // With little room, a follower gets a shard in pieces, as it gets a large one.
        let cramped = match call {
            Call::Feed(feed) if self.from.world.job.is_choppy && one_in(2) => {
                Some(Call::Feed(Cow::Owned(Feed { room: random(1..100), ..Feed::clone(feed) })))
            }
            _ => None,
        };
        let (bytes, thread) = (Rc::new(pack(cramped.as_ref().unwrap_or(call))?), self.thread);
        let answer = async move |server: &Rc<Server>| {
            server.thread(thread).answer(unpack(&bytes).map_err(failed)?).await
        };
        Ok(unpack(&self.run(answer).await?)?)
    }

    async fn send<T>(
        &self,
        frame: &Frame<'_>,
        read: impl FnOnce(Answered, &[u8]) -> T,
    ) -> Result<T, CallError> {
        let (len, thread) = (frame.bulk_len(), self.thread);
        let mut bulk = vec![0u64; len.div_ceil(size_of::<u64>())];
        frame.write_bulk(&mut bytemuck::cast_slice_mut(&mut bulk)[..len]);
        let sent = Rc::new((pack(&frame.head)?, bulk));
        let take = async move |server: &Rc<Server>| {
            let (bulk, mut widened) = (&bytemuck::cast_slice(&sent.1)[..len], Vec::new());
            let frame = Frame::decode(&sent.0, bulk, &mut widened).map_err(failed)?;
            let mut values = Vec::<f32>::new();
            let to = &mut values;
            let room = move |bytes: usize| {
                let to = to;
                to.resize(bytes / size_of::<f32>(), 0.0);
                bytemuck::cast_slice_mut(to)
            };
            let answered = server.thread(thread).take(&frame, room).await?;
            Ok((answered, values))
        };
        self.run(take).await.map(|(answered, values)| read(answered, bytemuck::cast_slice(&values)))
    }

    async fn append(
        &self,
        from: ServerId,
        to: ServerId,
        appends: &[Append],
    ) -> Result<Appended, CallError> {
        let mut appends = appends.to_vec();
        for append in appends.iter_mut().filter(|_| self.from.world.job.is_choppy && one_in(3)) {
            append.bytes.truncate(1 + random(0..append.bytes.len() as u64 + 1) as usize);
        }
        let (appends, thread) = (Rc::new(appends), self.thread);
        self.run(async move |server: &Rc<Server>| {
            let appends = Vec::from_iter(appends.iter().map(|append| append.with(&append.bytes)));
            server.thread(thread).append([from, to], &appends).await
        })
        .await
    }
}
