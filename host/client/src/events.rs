//! What a container hears from the master: messages, changes around it, and the request to stop.
//!
//! The master keeps the current conditions and the unanswered messages, and a listener fetches what
//! it has not seen. So nothing queues here, however slowly it reads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sateen_model::{Conditions, Levels, News, Seen};
use sateen_wire::Notice;

use crate::Result;
use crate::handle::Handle;
use crate::waiting::Pending;

/// A reason is truncated to this length, to fit in an RPC message. The master shows less still.
const MAX_REASON_CHARS: usize = 1 << 16;

/// Something that has happened. Changes in quick succession can be merged into one event.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A message from `sateen send` or a handler. Each is delivered once, and in order.
    Message(Message),
    /// This container's group has a new size.
    Instances(u32),
    /// The secret of this name was added, renewed or removed.
    Secret(String),
    /// This container has new log levels.
    LogLevels(Levels),
    /// This container should exit now.
    Stop,
}

/// A container's events, from [`Job::events`](crate::Job::events).
pub struct Events {
    handle: Arc<Handle>,
    listener: u64,
    /// The conditions that the caller has been told of, and the latest ones from the master.
    told: Conditions,
    latest: Conditions,
    last_message: u64,
    message: Option<Message>,
    news: Option<Pending<News>>,
}

impl Events {
    pub(crate) fn open(handle: &Arc<Handle>) -> Result<Self> {
        let (caller, listener) = (handle.caller()?, fastrand::u64(..));
        let News { conditions, .. } = handle.call(async move |session| {
            let seen = Seen { listener, ..Seen::default() };
            session.ask_master(async |master| master.listen(&caller, &seen).await).await
        })?;
        let instances = handle.instances.load(Relaxed);
        let told = Conditions { instances, stopping: false, ..conditions.clone() };
        let handle = handle.clone();
        Ok(Self {
            handle,
            listener,
            told,
            latest: conditions,
            last_message: Default::default(),
            message: Default::default(),
            news: Default::default(),
        })
    }

    /// This container's log levels, as of the last event.
    pub fn log_levels(&self) -> &Levels {
        &self.told.levels
    }

    /// Waits for the next event, for as long as the job lives.
    pub fn wait(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.wait_for(Duration::MAX)? {
                return Ok(event);
            }
        }
    }

    /// Returns `None` if there is no event within `limit`. With a limit of 0 it polls: an event
    /// comes with a later call.
    pub fn wait_for(&mut self, limit: Duration) -> Result<Option<Event>> {
        if let Some(event) = self.take() {
            return Ok(Some(event));
        }
        let (caller, conditions) = (self.handle.caller()?, Some(self.latest.clone()));
        let seen = Seen { listener: self.listener, message: self.last_message, conditions };
        let news = Pending::poll(&mut self.news, limit, || {
            self.handle.network.start(async move |session| {
                session.await_master(async |master| master.listen(&caller, &seen).await).await
            })
        })?;
        let Some(News { conditions, message }) = news else { return Ok(None) };
        self.latest = conditions;
        if let Some((number, content)) = message {
            self.last_message = number;
            self.message = Some(Message { handle: Some(self.handle.clone()), number, content });
        }
        Ok(self.take())
    }

    fn take(&mut self) -> Option<Event> {
        let Self { told, latest, .. } = self;
        if told.instances != latest.instances {
            told.instances = latest.instances;
            self.handle.instances.store(told.instances, Relaxed);
            return Some(Event::Instances(told.instances));
        }
        if told.levels != latest.levels {
            told.levels = latest.levels.clone();
            return Some(Event::LogLevels(told.levels.clone()));
        }
        let mut names = told.secrets.keys().chain(latest.secrets.keys());
        if let Some(name) =
            names.find(|it| told.secrets.get(*it) != latest.secrets.get(*it)).cloned()
        {
            match latest.secrets.get(&name) {
                Some(&version) => told.secrets.insert(name.clone(), version),
                None => told.secrets.remove(&name),
            };
            return Some(Event::Secret(name));
        }
        if let Some(message) = self.message.take() {
            return Some(Event::Message(message));
        }
        let stop = latest.stopping && !told.stopping;
        told.stopping = latest.stopping;
        stop.then_some(Event::Stop)
    }
}

/// A message whose sender waits for an answer. Dropping it without one rejects it.
pub struct Message {
    /// The connection, or `None` once the message is answered.
    handle: Option<Arc<Handle>>,
    number: u64,
    content: sateen_model::Message,
}

impl Message {
    /// The message's name, as given to `--message`.
    pub fn name(&self) -> &str {
        &self.content.name
    }

    /// The message's `KEY=VALUE` pairs.
    pub fn values(&self) -> &BTreeMap<String, String> {
        &self.content.values
    }

    /// Tells the sender that the message has been handled.
    pub fn acknowledge(mut self) -> Result<()> {
        self.answer(Ok(()))
    }

    /// Tells the sender that the message could not be handled, which fails the sender's command.
    pub fn reject(mut self, reason: &str) -> Result<()> {
        self.answer(Err(shorten(reason)))
    }

    fn answer(&mut self, outcome: std::result::Result<(), String>) -> Result<()> {
        let notice = Notice::Answer { message: self.number, outcome };
        self.handle.take().map_or(Ok(()), |handle| handle.tell(notice))
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        let Some(handle) = self.handle.take() else { return };
        let outcome = Err("it dropped the message without acknowledging it".into());
        let (caller, notice) = (handle.caller(), Notice::Answer { message: self.number, outcome });
        // Nobody waits for this rejection. If it is lost, the sender fails anyway, by timing out.
        handle.network.spawn(async move |session| {
            if let Ok(caller) = caller {
                drop(session.ask_master(async |master| master.tell(&caller, &notice).await).await);
            }
        });
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.content.fmt(f)
    }
}

pub(crate) fn shorten(reason: &str) -> String {
    reason.chars().take(MAX_REASON_CHARS).collect()
}
