//! Messages to containers. Each reaches an instance at most once; its sender learns the outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::{ContainerId, LaunchId, Message, Refusal, Seen};
use serde::{Deserialize, Serialize};

use super::{Action, Planner, Ticket, Time};

const MAX_UNANSWERED: usize = 256;
/// The most instances that an answer lists as not having handled a message.
const LISTED_FAILURES: usize = 8;

/// The open messages. A message's number is that of its ticket.
#[derive(Debug, Default)]
pub(super) struct Mailbox(pub(super) BTreeMap<Ticket, OpenMessage>);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct OpenMessage {
    message: Message,
    deadline: Time,
    recipients: usize,
    /// The recipients yet to answer, each with the launch and listener that fetched it, if any.
    #[serde(with = "crate::pairs")]
    open: BTreeMap<ContainerId, Option<(u64, u64)>>,
    failures: Vec<String>,
}

impl Mailbox {
    pub(super) fn deadlines(&self) -> impl Iterator<Item = Time> {
        self.0.values().map(|letter| letter.deadline)
    }

    pub(super) fn answered(
        &mut self,
        id: &ContainerId,
        message: Ticket,
        outcome: Result<(), String>,
    ) {
        if let Some(letter) = self.0.get_mut(&message)
            && letter.open.remove(id).is_some()
        {
            letter.failures.extend(outcome.err().map(|why| format!("{id} rejected it: {why}")));
        }
    }
}

impl Planner {
    pub(super) fn post(
        &mut self,
        ticket: Ticket,
        group: Option<&str>,
        message: Message,
        limit: Duration,
    ) {
        match message.check().and_then(|()| self.recipients(group)) {
            Ok(open) => {
                let (deadline, recipients) = (self.now.saturating_add(limit), open.len());
                let open = open.into_iter().map(|id| (id, None)).collect();
                self.mail.0.insert(
                    ticket,
                    OpenMessage { message, deadline, recipients, open, failures: Vec::new() },
                );
            }
            Err(refusal) => self.actions.push(Action::Answer(ticket, Err(refusal))),
        }
    }

    fn recipients(&self, only: Option<&str>) -> Result<Vec<ContainerId>, Refusal> {
        let groups = only
            .map_or(Ok(&self.groups[..]), |name| self.find(name).map(|at| &self.groups[at..=at]))?;
        let mut recipients = Vec::new();
        for group in groups.iter().filter(|it| !it.is_servers() && !self.is_held_back(it)) {
            let members = group.members().iter().enumerate();
            recipients.extend(members.filter(|(_, it)| !it.is_done()).map(|(id, _)| group.id(id)));
        }
        match () {
            () if groups.iter().all(|group| group.is_servers()) => {
                Err(Refusal::Invalid("servers take no messages".into()))
            }
            () if self.is_ending() => Err(self.ending_refusal()),
            () if recipients.is_empty() => {
                Err(Refusal::Failed("no instance runs, or is about to".into()))
            }
            () if self.mail.0.len() >= MAX_UNANSWERED => {
                Err(Refusal::Failed(format!("{MAX_UNANSWERED} messages are unanswered already")))
            }
            () => Ok(recipients),
        }
    }

    /// A listener's next message. From then on, no other listener of that instance gets it.
    pub fn fetch(&mut self, caller: &LaunchId, seen: &Seen) -> Option<(u64, Message)> {
        let own = (caller.launch, seen.listener);
        let mut later = self.mail.0.iter_mut().filter(|(number, _)| number.0 > seen.message);
        later.find_map(|(number, letter)| {
            let taker = letter.open.get_mut(&caller.id)?.get_or_insert(own);
            (*taker == own).then(|| (number.0, letter.message.clone()))
        })
    }

    pub(super) fn settle_mail(&mut self) {
        let mut letters = std::mem::take(&mut self.mail.0);
        letters.retain(|&ticket, letter| {
            let late = self.now >= letter.deadline;
            letter.open.retain(|id, taker| {
                let failure = self.failure(id, taker.map(|(launch, _)| launch), late);
                letter.failures.extend(failure.map(|failure| format!("{id} {failure}")));
                failure.is_none()
            });
            if letter.open.is_empty() {
                self.actions.push(Action::Answer(ticket, letter.outcome()));
            }
            !letter.open.is_empty()
        });
        self.mail.0 = letters;
    }

    /// Why an instance will not answer. One that restarts before fetching the message still can.
    fn failure(&self, id: &ContainerId, taken_by: Option<u64>, late: bool) -> Option<&'static str> {
        let Some(instance) = self.instance(id).filter(|it| !it.is_done()) else {
            return Some("ended without acknowledging it");
        };
        match (taken_by, instance.life()) {
            (Some(launch), life) if life.is_none() || launch != instance.launch => {
                Some("ended without acknowledging it")
            }
            _ if !late => None,
            (Some(_), _) => Some("did not acknowledge it in time"),
            (None, Some(life)) if life.listens => Some("did not fetch it in time"),
            (None, Some(_)) => Some("does not listen for messages"),
            (None, None) => Some("is not running"),
        }
    }
}

impl OpenMessage {
    fn outcome(&self) -> Result<String, Refusal> {
        let Self { message: Message { name, .. }, recipients, failures, .. } = self;
        let handled =
            format!("{} of {recipients} instances handled `{name}`", recipients - failures.len());
        match &failures[..failures.len().min(LISTED_FAILURES)] {
            [] => Ok(handled),
            listed => Err(Refusal::Failed(format!("{handled}: {}", listed.join("; ")))),
        }
    }
}
