//! Carries out the commands of users and handlers.

use std::path::PathBuf;
use std::rc::Rc;

use sateen_cluster::Cluster;
use sateen_model::{Level, Refusal};
use sateen_spec::{MASTER, Secrets, choices};
use sateen_wire::Command;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::Event;
use crate::master::Master;
use crate::planner::{Input, Ticket};

impl<C: Cluster> Master<C> {
    /// Returns once the command has taken effect, which it goes on to do if the future is dropped.
    pub(crate) async fn command(self: &Rc<Self>, command: Command) -> Result<String, Refusal> {
        match command {
            Command::Stop { force } => {
                self.observe(Input::Stop { force });
                Ok(String::new())
            }
            Command::Save(folder) => self.save_on_request(folder).await,
            Command::Change { change, limit } => {
                let limit = limit.unwrap_or_else(|| self.stored.job.change_limit());
                self.ask_planner(|ticket| Input::Change { ticket, change, limit }).await
            }
            Command::Send { group, message, limit } => {
                self.ask_planner(|ticket| Input::Send { ticket, group, message, limit }).await
            }
            Command::LogLevel { group, logger, level } => {
                self.set_level(group, logger, level).map(|event| self.announce(event))
            }
            Command::Secret { name, value } => {
                self.set_secret(name, value.as_deref()).map(|event| self.announce(event))
            }
        }
    }

    async fn ask_planner(&self, input: impl FnOnce(Ticket) -> Input) -> Result<String, Refusal> {
        let (ticket, (answer, answered)) = (Ticket(self.next_number()), oneshot::channel());
        self.tickets.borrow_mut().insert(ticket, answer);
        self.observe(input(ticket));
        answered.await.unwrap_or_else(|_| Err(self.planner.borrow().ending_refusal()))
    }

    async fn save_on_request(self: &Rc<Self>, folder: PathBuf) -> Result<String, Refusal> {
        self.await_servers().await?;
        if self.planner.borrow().is_ending() {
            return Err(Refusal::Failed(
                "the job is ending, and saves its last checkpoint itself".into(),
            ));
        }
        // On a task of its own, so that a caller who leaves does not pull the folder from under
        // the servers.
        let master = self.clone();
        let saved = spawn_local(async move { master.save(&folder).await }).await;
        let path = saved.unwrap_or_else(|error| Err(error.to_string()));
        path.map(|path| path.display().to_string())
            .map_err(|why| Refusal::Failed(format!("the checkpoint was not saved: {why}")))
    }

    fn announce(&self, event: Event) -> String {
        let line = event.to_string();
        self.record(event);
        self.changed.notify_waiters();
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
        let mut levels = self.levels.borrow_mut();
        levels.set(group.clone(), logger.clone(), level)?;
        (self.set_own_levels)(&levels.of(MASTER));
        Ok(Event::LogLevelChanged { group, logger, level })
    }

    fn set_secret(&self, name: String, value: Option<&[u8]>) -> Result<Event, Refusal> {
        let (files, mut versions) = (self.dir.secrets(), self.secrets.borrow_mut());
        let names = Vec::from_iter(versions.keys().cloned());
        let changed = match value {
            Some(value) => {
                Secrets::check(&name, value, &names).map_err(Refusal::Invalid)?;
                files.set(&name, value).map(|()| versions.insert(name.clone(), self.next_number()))
            }
            None if names.contains(&name) => files.remove(&name).map(|()| versions.remove(&name)),
            None => {
                let hint = choices(&name, names.iter().map(String::as_str));
                return Err(Refusal::Invalid(format!("the job has no secret `{name}`; {hint}")));
            }
        };
        changed.map_err(|error| Refusal::Failed(error.to_string()))?;
        Ok(Event::SecretChanged { name, removed: value.is_none() })
    }
}
