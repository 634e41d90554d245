//! Carries out the commands of users and handlers.

use std::rc::Rc;

use sateen_model::{Command, Level, Levels, Refusal, Swap, choices};
use sateen_planner::{Asker, Input, MasterState, Ticket};
use sateen_spec::MASTER;
use sateen_status::Event;
use tokio::task::spawn_local;

use crate::core::Core;
use crate::saves::Saves;
use crate::secrets::SecretChanges;
use crate::swaps::Swaps;
use crate::tickets::TicketChanges;

/// The most swaps that may wait, and likewise the most saves for handlers.
const MAX_WAITING: usize = 64;

pub(crate) struct Commands {
    pub(crate) core: Rc<Core>,
    pub(crate) saves: Rc<Saves>,
    pub(crate) swaps: Rc<Swaps>,
    pub(crate) secrets: SecretChanges,
    pub(crate) tickets: TicketChanges,
    pub(crate) set_own_levels: Box<dyn Fn(&Levels)>,
}

impl Commands {
    /// Returns once the command has taken effect. The command goes on if the future is dropped.
    pub(crate) async fn command(
        self: &Rc<Self>,
        request: u64,
        command: Command,
    ) -> Result<String, Refusal> {
        let answer = || self.core.state.borrow().commands.answer(request);
        if answer().is_none() && !self.core.state.borrow().commands.is_open(request) {
            self.begin(Asker::User(request), command);
        }
        self.core.until(|_| answer().transpose()).await
    }

    /// Starts a command. Any that a successor does not resume is immediate, or safe to begin anew.
    pub(crate) fn begin(self: &Rc<Self>, asker: Asker, command: Command) {
        let (ticket, this) = (self.core.state.borrow_mut().commands.open(asker), self.clone());
        match command {
            Command::Stop { force } => {
                self.core.observe(Input::Stop { force });
                let saving = if force { Ok(()) } else { self.saves.last.borrow_mut().hear_stop() };
                self.core.answer(ticket, saving.map(|()| String::new()));
            }
            Command::Change { change, limit } => {
                let limit =
                    limit.unwrap_or_else(|| self.core.stored.job.change_limit(&change.groups()));
                self.core.observe(Input::Change { ticket, change, limit });
            }
            Command::Send { group, message, limit } => {
                self.core.observe(Input::Send { ticket, group, message, limit });
            }
            Command::LogLevel { group, logger, level } => {
                self.core.answer(
                    ticket,
                    self.set_level(group, logger, level).map(|event| self.core.announce(event)),
                );
            }
            Command::Save(folder) => {
                spawn_local(async move {
                    this.core.answer(ticket, this.saves.save_on_request(folder).await)
                });
            }
            Command::Secret { name, value: None }
                if !self.secrets.versions.borrow().contains_key(&name) =>
            {
                let hint =
                    choices(&name, self.secrets.versions.borrow().keys().map(String::as_str));
                let unknown = format!("the job has no secret `{name}`; {hint}");
                self.core.answer(ticket, Err(Refusal::Invalid(unknown)));
            }
            Command::Secret { name, value } => {
                if value.is_none() {
                    self.core.state.borrow_mut().commands.removals.insert(ticket, name.clone());
                }
                self.change_secret(ticket, name, value);
            }
            Command::IssueTicket(it) => {
                spawn_local(async move { this.core.answer(ticket, this.tickets.issue(it).await) });
            }
            Command::RevokeTicket(it) => {
                spawn_local(async move { this.core.answer(ticket, this.tickets.revoke(it).await) });
            }
            Command::Swap(_) if self.core.state.borrow().commands.swaps.0.len() >= MAX_WAITING => {
                self.core.answer(
                    ticket,
                    Err(Refusal::Failed(format!("{MAX_WAITING} swaps are waiting"))),
                );
            }
            Command::Swap(swap) => {
                self.core.state.borrow_mut().commands.swaps.0.insert(ticket, swap.clone());
                self.start_swap(ticket, swap);
            }
        }
    }

    /// Adds a checkpoint to the job's own folder.
    pub(crate) fn begin_save(self: &Rc<Self>, asker: Asker) {
        let ticket = self.core.state.borrow_mut().commands.open(asker);
        if self.core.state.borrow().commands.saves.len() >= MAX_WAITING {
            return self
                .core
                .answer(ticket, Err(Refusal::Failed(format!("{MAX_WAITING} saves are waiting"))));
        }
        self.core.state.borrow_mut().commands.saves.insert(ticket);
        self.start_save(ticket);
    }

    fn start_save(self: &Rc<Self>, ticket: Ticket) {
        let (this, folder) = (self.clone(), self.core.own_checkpoints());
        spawn_local(
            async move { this.core.answer(ticket, this.saves.save_on_request(folder).await) },
        );
    }

    fn start_swap(self: &Rc<Self>, ticket: Ticket, swap: Swap) {
        let this = self.clone();
        spawn_local(async move {
            if let Err(refusal) = this.swaps.swap(ticket, &swap).await {
                this.core.answer(ticket, Err(refusal));
            }
            this.swaps.remove_unused_files().await;
        });
    }

    /// Takes up the commands that the last master left open.
    pub(crate) fn resume(self: &Rc<Self>) {
        let MasterState { commands, fleet, .. } = &mut *self.core.state.borrow_mut();
        commands.keep_open(|ticket| self.core.planner.borrow().has_ticket(ticket));
        for (&ticket, name) in &commands.removals {
            self.change_secret(ticket, name.clone(), None);
        }
        for (&ticket, swap) in &commands.swaps.0 {
            // A swap that has reached its switch is answered by the fleet's outcome.
            if !fleet.has_ticket(ticket.0) {
                self.start_swap(ticket, swap.clone());
            }
        }
        commands.saves.iter().for_each(|&ticket| self.start_save(ticket));
    }

    fn change_secret(self: &Rc<Self>, ticket: Ticket, name: String, value: Option<Vec<u8>>) {
        let this = self.clone();
        spawn_local(async move {
            // Secrets are files, and only a master that still leads may change those.
            this.core.durable().await;
            let set = this.secrets.set(name, value.as_deref()).await;
            this.core.answer(ticket, set.map(|event| this.core.announce(event)));
        });
    }

    fn set_level(
        &self,
        group: Option<String>,
        logger: Option<String>,
        level: Option<Level>,
    ) -> Result<Event, Refusal> {
        if let Some(group) = group.as_ref().filter(|group| *group != MASTER) {
            self.core.planner.borrow().size(group)?;
        }
        let levels = &mut self.core.state.borrow_mut().levels;
        levels.set(group.clone(), logger.clone(), level)?;
        (self.set_own_levels)(&levels.of(MASTER));
        Ok(Event::LogLevelChanged { group, logger, level })
    }
}
