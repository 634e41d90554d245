//! The subcommands under which Sateen starts itself.

use std::convert::Infallible;
use std::path::PathBuf;
use std::{env, process, thread};

use clap::Parser;
use sateen_cli::start_logging;
use sateen_client::{Event, Job};
use sateen_cluster::{GIVES_WAY, MasterSlot};
use sateen_job_folder::Home;
use sateen_master::Departure;
use sateen_model::{ContainerId, Error, LaunchId, Levels, ServerId};
use sateen_spec::{SERVERS, var};

#[derive(Parser)]
pub(crate) enum Role {
    #[command(name = sateen_spec::MASTER_COMMAND)]
    Master {
        job: String,
        slot: u32,
        #[arg(long)]
        rescue: bool,
    },
    #[command(name = sateen_spec::SERVER_COMMAND)]
    Server {
        launch: u64,
        #[arg(env = var::JOB)]
        job: String,
    },
    #[command(name = sateen_cluster::SHIM_COMMAND)]
    Shim { folder: PathBuf },
    #[command(name = sateen_cluster::POD_COMMAND)]
    Pod { job: String, group: String, instance: u32 },
    #[command(name = sateen_cluster::TASK_COMMAND)]
    Task {
        job: String,
        group: String,
        instance: u32,
        launch: u64,
        #[arg(long)]
        rescue: bool,
    },
    #[command(name = sateen_cli::KEEPER_COMMAND)]
    Keeper,
    #[command(name = sateen_sandbox::COMPILE_COMMAND)]
    Compile,
}

impl Role {
    pub(crate) fn play(self) -> Result<(), Error> {
        let dir = |job: &str| Home::from_env().map(|home| home.dir_for(job));
        match self {
            Self::Master { job, slot, rescue } => {
                let slot = MasterSlot { number: slot, rescues: rescue };
                match sateen_master::run(&dir(&job)?, slot, Box::new(start_logging())) {
                    Err(departure @ Departure::Superseded(_)) => {
                        sateen_cli::note(departure);
                        process::exit(GIVES_WAY)
                    }
                    outcome => outcome.map_err(Error::failed),
                }
            }
            Self::Server { launch, job } => {
                let set_levels = start_logging();
                let announce = |address: &str| Error::failed(announce_server(address, set_levels));
                sateen_server::run(
                    &dir(&job)?,
                    ServerId(launch),
                    &env::current_exe()?,
                    Box::new(announce),
                )
                .map_err(|error| Error::failed(format!("{error:#}")))
            }
            Self::Shim { folder } => Ok(sateen_cluster::run_shim(&folder)?),
            Self::Pod { job, group, instance } => {
                Ok(sateen_cluster::run_pod(&dir(&job)?, ContainerId::new(&group, instance))?)
            }
            Self::Task { job, group, instance, launch, rescue } => {
                let which = LaunchId { id: ContainerId::new(&group, instance), launch };
                Ok(sateen_cluster::run_task(&dir(&job)?, which, rescue)?)
            }
            Self::Keeper => sateen_cli::keep(),
            Self::Compile => Ok(sateen_sandbox::compile_as_child()?),
        }
    }
}

/// Joins the job as any container that uses the client does. It returns only if it cannot begin to,
/// because serving does not depend on the master.
fn announce_server(address: &str, set_levels: impl Fn(&Levels)) -> sateen_client::Error {
    let joined = Job::connect().and_then(|job| Ok((job.announce(SERVERS, address)?, job)));
    let (_announcement, job) = match joined {
        Ok(joined) => joined,
        Err(error) => return error,
    };
    tracing::info!("serving on {address}");
    let follow = || {
        let mut events = job.events()?;
        set_levels(events.log_levels());
        loop {
            if let Event::LogLevels(levels) = events.wait()? {
                set_levels(&levels);
            }
        }
    };
    let Err::<Infallible, sateen_client::Error>(error) = follow();
    tracing::debug!("no longer following the log levels: {error}");
    loop {
        thread::park();
    }
}
