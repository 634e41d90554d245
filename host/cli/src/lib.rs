//! The `sateen` command: arguments and output. Results go to standard output, and progress to
//! standard error.

mod arguments;
mod checkpoint;
mod daemon;
mod help;
mod jobs;
mod live;
mod output;
mod plugin;
mod run;
mod status;
mod train;
mod ui;

use std::env;
use std::process::ExitCode;

use clap::FromArgMatches;
use sateen_master::{Error, Parting, Role};
use sateen_model::{ContainerId, ServerId};
use sateen_spec::{Home, StoredJob};

use arguments::{Arguments, Command};

type Result<T = ()> = std::result::Result<T, Error>;

/// Runs the command that this process was given.
pub fn main() -> ExitCode {
    daemon::allow_many_files();
    let arguments = Arguments::from_arg_matches(&help::command().get_matches());
    let Err(error) = dispatch(arguments.unwrap_or_else(|error| error.exit()).command) else {
        return ExitCode::SUCCESS;
    };
    output::complain(&error);
    ExitCode::from(match error {
        Error::Failed(_) => 1,
        Error::BadInput(_) => 2,
    })
}

fn dispatch(command: Command) -> Result {
    match command {
        Command::Init { dir } => run::init(&dir),
        Command::Check(file) => run::check(&file),
        Command::Run { file, dry_run: true, .. } => run::dry_run(&file),
        Command::Run { file, detach, resume, .. } => {
            run::run(&file, detach, resume.into_resume().as_ref())
        }
        Command::List { json } => on_this_thread(jobs::list(json)),
        Command::Status { job, watch, json } => on_this_thread(status::status(&job, watch, json)),
        Command::Events { job, follow, json } => on_this_thread(jobs::events(&job, follow, json)),
        Command::Logs { job, containers, follow, json } => {
            on_this_thread(jobs::logs(&job, containers, follow, json))
        }
        Command::Wait { job } => on_this_thread(jobs::wait(&job)),
        Command::Stop { job, force } => on_this_thread(jobs::stop(&job, force)),
        Command::Live(command) => on_this_thread(live::dispatch(command)),
        Command::Ui(arguments) => on_this_thread(ui::ui(arguments)),
        Command::Completions { shell } => help::completions(shell),
        Command::Ready => {
            sateen_client::Job::connect().map_err(Error::bad_input)?.ready().map_err(Error::failed)
        }
        Command::Checkpoint(command) => checkpoint::dispatch(command),
        Command::Plugin(command) => plugin::dispatch(command),
        Command::Train(arguments) => train::train(*arguments),
        Command::Master { job, slot, rescue } => {
            let (dir, role) = (Home::from_env()?.dir_for(&job), Role { slot, rescues: rescue });
            match sateen_master::run(&dir, role, &env::current_exe()?, daemon::start_logging()) {
                Err(parting @ Parting::Superseded(_)) => {
                    output::note(parting);
                    std::process::exit(sateen_cluster::GIVES_WAY)
                }
                outcome => outcome.map_err(Error::failed),
            }
        }
        Command::Server { launch, job } => {
            let (dir, set_levels) = (Home::from_env()?.dir_for(&job), daemon::start_logging());
            sateen_server::run(&dir, ServerId(launch), &env::current_exe()?, set_levels)
                .map_err(|error| Error::failed(format!("{error:#}")))
        }
        Command::Shim { folder } => Ok(sateen_cluster::run_shim(&folder)?),
        Command::Pod { job, group, instance } => {
            let (dir, id) = (Home::from_env()?.dir_for(&job), ContainerId::new(&group, instance));
            let master = |stored: &StoredJob| {
                sateen_master::master_launch(&dir, &stored.job, Role { slot: 0, rescues: false })
            };
            Ok(sateen_cluster::pod::run(&dir, id, &env::current_exe()?, master)?)
        }
        Command::Compile => Ok(sateen_sandbox::compile_as_child()?),
    }
}

fn on_this_thread(command: impl Future<Output = Result>) -> Result {
    sateen_wire::block_on(command)?
}
