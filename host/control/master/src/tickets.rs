//! Issues and revokes tickets. Either is answered once the master and all servers act on it.

use std::rc::Rc;

use sateen_model::{Refusal, TicketDigest};
use sateen_status::Event;

use crate::core::Core;
use crate::links::Links;

const MAX_TICKETS: usize = 1024;

pub(crate) struct TicketChanges {
    pub(crate) core: Rc<Core>,
    pub(crate) links: Rc<Links>,
}

impl TicketChanges {
    /// Returns the master's address and the servers', as a JSON list.
    pub(crate) async fn issue(&self, ticket: TicketDigest) -> Result<String, Refusal> {
        self.core.await_ready().await?;
        if self.core.state.borrow().tickets.len() >= MAX_TICKETS {
            let why = format!("a job can have {MAX_TICKETS} tickets at a time; revoke some");
            return Err(Refusal::Invalid(why));
        }
        if self.core.state.borrow_mut().tickets.insert(ticket) {
            let valid = self.core.state.borrow().tickets.len();
            self.core.record(Event::TicketIssued { valid });
        }
        self.spread().await?;
        let servers = self.core.planner.borrow().view().servers.into_values().map(|it| it.address);
        let master = self.core.dir.master_address().unwrap_or_default();
        Ok(serde_json::Value::from_iter([master].into_iter().chain(servers)).to_string())
    }

    pub(crate) async fn revoke(&self, ticket: Option<TicketDigest>) -> Result<String, Refusal> {
        let event = {
            let tickets = &mut self.core.state.borrow_mut().tickets;
            let revoked = tickets.extract_if(.., |it| ticket.is_none_or(|own| own == *it)).count();
            Event::TicketsRevoked { revoked, valid: tickets.len() }
        };
        let line = self.core.announce(event);
        self.spread().await.map(|()| line)
    }

    async fn spread(&self) -> Result<(), Refusal> {
        self.core.durable().await;
        self.core.until(|planner| Ok(self.links.have_tickets(&planner.view()).then_some(()))).await
    }
}
