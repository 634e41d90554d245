//! The commands that are under way, and the answers to the most recent ones.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use sateen_model::{Records, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::Result;

use crate::Ticket;
use crate::swaps::SwapQueue;

/// More answers are kept than one plan can give, so that each caller finds its own.
const KEPT_ANSWERS: usize = 512;

pub type Answer = std::result::Result<String, Refusal>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Asker {
    /// A user, with the number that the user gave the request.
    User(u64),
    Handler(String),
}

/// Dedups commands: a user who resends one after losing the master gets the original's answer.
#[derive(Default, Serialize, Deserialize)]
pub struct CommandLog {
    tickets: u64,
    open: BTreeMap<Ticket, Asker>,
    /// Answers by request, newest first. Each is its own record, so that it is written only once.
    #[serde(default, skip_serializing)]
    answered: VecDeque<(u64, Answer)>,
    /// The count of all answers so far, which numbers their records.
    answers: i64,
    /// The open commands that remove a secret. If begun anew, they could find the secret gone.
    pub removals: BTreeMap<Ticket, String>,
    /// The open swaps and handlers' saves. They are stored because nobody would resend them.
    pub swaps: SwapQueue,
    pub saves: BTreeSet<Ticket>,
}

impl CommandLog {
    pub(super) fn store(&self, records: &mut Records) -> Result<()> {
        records.put("commands", self)?;
        let mut aged = self.answered.iter().zip(0..);
        aged.try_for_each(|(it, age)| records.put(format!("answer/{}", self.answers - age), it))
    }

    pub(super) fn restore(records: &Records) -> Result<Self> {
        let mut commands: Self = records.get::<Option<_>>("commands")?.unwrap_or_default();
        commands.answered.extend(records.all::<i64, _>("answer/")?.into_values().rev());
        Ok(commands)
    }

    pub fn open(&mut self, asker: Asker) -> Ticket {
        self.tickets += 1;
        self.open.insert(Ticket(self.tickets), asker);
        Ticket(self.tickets)
    }

    /// Returns the handler and the reason, if a handler's action has failed.
    pub fn close(&mut self, ticket: Ticket, answer: Answer) -> Option<(String, String)> {
        self.removals.remove(&ticket);
        self.swaps.0.remove(&ticket);
        self.saves.remove(&ticket);
        match (self.open.remove(&ticket), answer) {
            (Some(Asker::User(request)), answer) => {
                self.answered.truncate(KEPT_ANSWERS - 1);
                self.answered.push_front((request, answer));
                self.answers += 1;
            }
            (Some(Asker::Handler(name)), Ok(done)) => tracing::info!("handler `{name}`: {done}"),
            (Some(Asker::Handler(name)), Err(refusal)) => return Some((name, refusal.to_string())),
            (None, _) => {}
        }
        None
    }

    pub fn is_open(&self, request: u64) -> bool {
        self.open.values().any(|asker| *asker == Asker::User(request))
    }

    pub fn answer(&self, request: u64) -> Option<Answer> {
        self.answered.iter().find(|(own, _)| *own == request).map(|(_, answer)| answer.clone())
    }

    /// Forgets the commands that died with the last master. If resent, they begin anew.
    pub fn keep_open(&mut self, goes_on: impl Fn(Ticket) -> bool) {
        let own =
            BTreeSet::from_iter(self.removals.keys().chain(self.swaps.0.keys()).chain(&self.saves));
        self.open.retain(|ticket, _| goes_on(*ticket) || own.contains(ticket));
    }
}
