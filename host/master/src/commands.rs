//! Carries out the commands of users and handlers.

use std::path::PathBuf;
use std::rc::Rc;

use sateen_model::{Level, Refusal};
use sateen_spec::{MASTER, Secrets, choices};
use sateen_wire::{Command, Swap};
use tokio::task::spawn_local;

use crate::Event;
use crate::book::{Asker, Book};
use crate::master::Master;
use crate::planner::{Input, Ticket};
use crate::save::Occasion;

/// Of swaps, and of handlers' saves.
const MAX_WAITING: usize = 64;

impl Master {
    /// Returns once the command has taken effect, which it goes on to do if the future is dropped.
    pub(crate) async fn command(
        self: &Rc<Self>,
        request: u64,
        command: Command,
    ) -> Result<String, Refusal> {
        let answer = || self.book.borrow().commands.answer(request);
        if answer().is_none() && !self.book.borrow().commands.is_open(request) {
            self.begin(Asker::User(request), command);
        }
        self.until(|_| answer().transpose()).await
    }

    /// What a successor does not take up is done at once, or is safe to begin anew.
    pub(crate) fn begin(self: &Rc<Self>, asker: Asker, command: Command) {
        let (ticket, master) = (self.book.borrow_mut().commands.open(asker), self.clone());
        match command {
            Command::Stop { force } => {
                self.observe(Input::Stop { force });
                let saving = if force { Ok(()) } else { self.last_save.borrow_mut().hear_stop() };
                self.answer(ticket, saving.map(|()| String::new()));
            }
            Command::Change { change, limit } => {
                let limit = limit.unwrap_or_else(|| self.stored.job.change_limit(&change.groups()));
                self.observe(Input::Change { ticket, change, limit });
            }
            Command::Send { group, message, limit } => {
                self.observe(Input::Send { ticket, group, message, limit });
            }
            Command::LogLevel { group, logger, level } => {
                self.answer(
                    ticket,
                    self.set_level(group, logger, level).map(|event| self.announce(event)),
                );
            }
            Command::Save(folder) => {
                spawn_local(
                    async move { master.answer(ticket, master.save_on_request(folder).await) },
                );
            }
            Command::Secret { name, value: None } if !self.secrets.borrow().contains_key(&name) => {
                let hint = choices(&name, self.secrets.borrow().keys().map(String::as_str));
                let unknown = format!("the job has no secret `{name}`; {hint}");
                self.answer(ticket, Err(Refusal::Invalid(unknown)));
            }
            Command::Secret { name, value } => {
                if value.is_none() {
                    self.book.borrow_mut().commands.removals.insert(ticket, name.clone());
                }
                self.change_secret(ticket, name, value);
            }
            Command::Swap(_) if self.book.borrow().commands.swaps.len() >= MAX_WAITING => {
                self.answer(
                    ticket,
                    Err(Refusal::Failed(format!("{MAX_WAITING} swaps are waiting"))),
                );
            }
            Command::Swap(swap) => {
                self.book.borrow_mut().commands.swaps.insert(ticket, swap.clone());
                self.start_swap(ticket, swap);
            }
        }
    }

    /// Adds a checkpoint to the job's own folder.
    pub(crate) fn begin_save(self: &Rc<Self>, asker: Asker) {
        let ticket = self.book.borrow_mut().commands.open(asker);
        if self.book.borrow().commands.saves.len() >= MAX_WAITING {
            return self
                .answer(ticket, Err(Refusal::Failed(format!("{MAX_WAITING} saves are waiting"))));
        }
        self.book.borrow_mut().commands.saves.insert(ticket);
        self.start_save(ticket);
    }

    fn start_save(self: &Rc<Self>, ticket: Ticket) {
        let (master, folder) = (self.clone(), self.own_checkpoints());
        spawn_local(async move { master.answer(ticket, master.save_on_request(folder).await) });
    }

    fn start_swap(self: &Rc<Self>, ticket: Ticket, swap: Swap) {
        let master = self.clone();
        spawn_local(async move {
            if let Err(refusal) = master.swap(ticket, &swap).await {
                master.answer(ticket, Err(refusal));
            }
            master.remove_unused_files().await;
        });
    }

    /// Takes up the commands that the last master left open.
    pub(crate) fn resume_commands(self: &Rc<Self>) {
        let Book { commands, fleet, .. } = &mut *self.book.borrow_mut();
        commands.keep_open(|ticket| self.planner.borrow().has_ticket(ticket));
        for (&ticket, name) in &commands.removals {
            self.change_secret(ticket, name.clone(), None);
        }
        for (&ticket, swap) in &commands.swaps {
            // One that has come as far as its switch is answered by that.
            if !fleet.has_ticket(ticket.0) {
                self.start_swap(ticket, swap.clone());
            }
        }
        commands.saves.iter().for_each(|&ticket| self.start_save(ticket));
    }

    fn change_secret(self: &Rc<Self>, ticket: Ticket, name: String, value: Option<Vec<u8>>) {
        let master = self.clone();
        spawn_local(async move {
            // Secrets are files, and only a master that still leads may change those.
            master.durable().await;
            let set = master.set_secret(name, value.as_deref()).await;
            master.answer(ticket, set.map(|event| master.announce(event)));
        });
    }

    async fn save_on_request(&self, folder: PathBuf) -> Result<String, Refusal> {
        self.await_servers().await?;
        if self.planner.borrow().is_ending() && self.last_save.borrow().trouble().is_none() {
            return Err(Refusal::Failed(
                "the job is ending, and saves its last checkpoint itself".into(),
            ));
        }
        let saved = self.save(&folder, Occasion::Request, None).await;
        let path =
            saved.map_err(|why| Refusal::Failed(format!("the checkpoint was not saved: {why}")))?;
        self.last_save.borrow_mut().hear_saved();
        Ok(path.unwrap_or_default().display().to_string())
    }

    pub(crate) fn announce(&self, event: Event) -> String {
        let line = event.to_string();
        self.record(event);
        line
    }

    fn set_level(
        &self,
        group: Option<String>,
        logger: Option<String>,
        level: Option<Level>,
    ) -> Result<Event, Refusal> {
        if let Some(group) = group.as_ref().filter(|group| *group != MASTER) {
            self.planner.borrow().size(group)?;
        }
        let levels = &mut self.book.borrow_mut().levels;
        levels.set(group.clone(), logger.clone(), level)?;
        (self.set_own_levels)(&levels.of(MASTER));
        Ok(Event::LogLevelChanged { group, logger, level })
    }

    async fn set_secret(&self, name: String, value: Option<&[u8]>) -> Result<Event, Refusal> {
        let _alone = self.changing_secrets.lock().await;
        let (files, names) = (self.dir.secrets(), self.dir.secrets().names());
        value
            .map_or(Ok(()), |value| Secrets::check(&name, value, &names))
            .map_err(Refusal::Invalid)?;
        let failed = |error: std::io::Error| Refusal::Failed(error.to_string());
        self.cluster.keep_secret(&name, value).await.map_err(failed)?;
        let changed = match value {
            Some(value) => {
                let (files, name, value) = (files.clone(), name.clone(), value.to_vec());
                let set = crate::master::off_thread(move || files.set(&name, &value));
                set.await.map_err(std::io::Error::other)
            }
            None if names.contains(&name) => files.remove(&name),
            None => Ok(()),
        };
        changed.map_err(failed)?;
        // A container that hears of a new value reads it from its own files.
        let spread = self.cluster.spread(None).await;
        self.secrets.replace(files.versions());
        spread.map(|()| Event::SecretChanged { name, removed: value.is_none() }).map_err(failed)
    }
}
