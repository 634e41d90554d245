//! The ways to connect to a job: as a container, from outside, by attaching, and with a ticket.

use std::env;
use std::path::{Path, PathBuf, absolute};

use sateen_credentials::Ticket;
use sateen_job_folder::Home;
use sateen_model::{Applicant, ContainerId, Refusal};
use sateen_spec::var;
use sateen_wire::{Maps, Way};

use crate::handle::Handle;
use crate::session::{Entry, Role};
use crate::{Error, Job, Result};

/// Where a job is found.
#[derive(Clone, Debug)]
pub enum Address {
    /// The job of this name under `SATEEN_HOME`.
    Name(String),
    /// The job of this name under another home.
    Within(PathBuf, String),
    /// The job for which `sateen ticket` wrote this file.
    Ticket(PathBuf),
}

/// A place in a group with `attached = true`.
#[derive(Clone, Debug)]
pub struct Place {
    group: String,
    instance: u32,
    ranks: Option<u32>,
    is_watched: bool,
}

impl Place {
    /// The instance of this number.
    pub fn new(group: &str, instance: u32) -> Self {
        Self { group: group.to_owned(), instance, ranks: None, is_watched: false }
    }

    /// The instance that `RANK` or `SLURM_PROCID` names, or else 0. If the launcher says how many
    /// processes it has started, that must be the group's size.
    pub fn of_rank(group: &str) -> Result<Self> {
        let read = |name: &str| {
            let text = env::var(name).ok().filter(|text| !text.is_empty());
            let wrong =
                |text| Error::Invalid(format!("{name} must be a whole number, not {text:?}"));
            text.map(|text| text.parse().map_err(|_| wrong(text))).transpose()
        };
        // Lightning numbers the processes that it starts only within their machine.
        let machine = read("NODE_RANK")?;
        let local = read("LOCAL_RANK")?.filter(|_| machine == Some(0));
        let (instance, ranks) = match (read("RANK")?.or(local), read("SLURM_PROCID")?) {
            (Some(rank), _) => (rank, read("WORLD_SIZE")?),
            (None, Some(task)) => (task, read("SLURM_STEP_NUM_TASKS")?),
            (None, None) if machine > Some(0) => {
                let why =
                    "NODE_RANK does not say which rank this is; set RANK, or name the instance";
                return Err(Error::Invalid(why.into()));
            }
            (None, None) => (0, None),
        };
        Ok(Self { ranks, ..Self::new(group, instance) })
    }

    /// The instance's number.
    pub fn instance(&self) -> u32 {
        self.instance
    }

    /// Says that something ends the job if this process dies, so that no pause is taken for that.
    #[must_use]
    pub fn watched(self) -> Self {
        Self { is_watched: true, ..self }
    }
}

impl Job {
    /// Connects as the container that this process runs in.
    ///
    /// A trainer has one connection at a time. A new one ends the old one, and resumes at its step.
    /// After [`Self::finish`], no connection of that trainer can take a step.
    pub fn connect() -> Result<Self> {
        let outside = |name: &str| {
            Error::Invalid(format!(
                "this is not a container of a Sateen job: {name} is missing or wrong"
            ))
        };
        let read = |name: &str| env::var(name).map_err(|_| outside(name));
        let (job, group) = (read(var::JOB)?, read(var::GROUP)?);
        let instance = read(var::INSTANCE)?.parse().map_err(|_| outside(var::INSTANCE))?;
        Self::enter(&Address::Name(job), Role::Container(ContainerId::new(&group, instance)))
    }

    /// Connects from outside, as a reader, to the job of this name under `SATEEN_HOME`.
    pub fn connect_to(job: &str) -> Result<Self> {
        Self::read(&Address::Name(job.into()))
    }

    /// Connects without reading the environment: as an instance of a group, or else as a reader.
    pub fn connect_at(home: &Path, job: &str, instance: Option<(&str, u32)>) -> Result<Self> {
        let role = instance.map(|(group, id)| Role::Container(ContainerId::new(group, id)));
        Self::enter(&Address::Within(home.into(), job.into()), role.unwrap_or(Role::Outsider))
    }

    /// Connects from outside, as a reader.
    pub fn read(job: &Address) -> Result<Self> {
        Self::enter(job, Role::Outsider)
    }

    /// Takes a place in an attached group, and fences any process that had it.
    ///
    /// The instance has completed once this process calls [`Self::close`], or drops the job after
    /// [`Self::finish`]. After any other end it has failed, and waits for another process.
    pub fn attach(job: &Address, place: Place) -> Result<Self> {
        let Place { group, instance, ranks, is_watched } = place;
        let host = sateen_machine::host_name();
        let (mark, pid) = (fastrand::u64(..), std::process::id());
        let applicant = Applicant { mark, host, pid, ranks, is_watched };
        Self::enter(job, Role::Attached(ContainerId::new(&group, instance), applicant))
    }

    fn enter(job: &Address, role: Role) -> Result<Self> {
        let entry = job.entry(role)?;
        let secrets = match &entry.way {
            Way::Folder(dir) => Some(dir.secrets()),
            Way::Ticket(_) => None,
        };
        Handle::join(entry).map(|handle| Self::new(handle, secrets))
    }
}

impl Address {
    /// The name of the job.
    pub fn name(&self) -> Result<String> {
        match self {
            Self::Name(name) | Self::Within(_, name) => Ok(name.clone()),
            Self::Ticket(path) => Ok(read_ticket(path)?.job.name),
        }
    }

    /// Finds the job's present run.
    pub(crate) fn entry(&self, role: Role) -> Result<Entry> {
        let maps = no_maps();
        let (home, name) = match self {
            Self::Name(name) => (Home::from_env(), name),
            Self::Within(home, name) => (Home::at(home), name),
            Self::Ticket(path) => {
                let ticket = read_ticket(path)?;
                let (terms, way) = (ticket.job.clone(), Way::by_ticket(ticket, maps.clone()));
                return Ok(Entry { way, terms, role, maps });
            }
        };
        let dir =
            home.map_err(Error::io)?.job(name).map_err(|it| Error::Invalid(it.to_string()))?;
        let terms = dir.stored_job().map_err(Error::io)?.terms();
        Ok(Entry { way: Way::Folder(dir), terms, role, maps })
    }

    /// The same job, whatever becomes of the environment and the working directory.
    pub(crate) fn fixed(&self) -> Result<Self> {
        let fixed = match self {
            Self::Name(name) => {
                Home::from_env().map(|it| Self::Within(it.path().into(), name.clone()))
            }
            Self::Within(home, name) => absolute(home).map(|it| Self::Within(it, name.clone())),
            Self::Ticket(path) => absolute(path).map(Self::Ticket),
        };
        fixed.map_err(Error::io)
    }
}

fn read_ticket(path: &Path) -> Result<Ticket> {
    Ticket::read(path).map_err(|error| Error::Invalid(error.to_string()))
}

fn no_maps() -> std::sync::Arc<Maps> {
    Maps::new(Refusal::Invalid(Error::no_servers().to_string()))
}
