//! The `sateen` command: arguments and output. Results go to standard output, and progress to
//! standard error.

mod arguments;
mod checkpoint;
mod help;
mod jobs;
mod keeper;
mod live;
mod output;
mod plugin;
mod process;
mod run;
mod status;
mod train;
mod ui;

use std::process::ExitCode;

use clap::FromArgMatches;
use sateen_model::Error;

use arguments::{Arguments, Command};
pub use keeper::{KEEPER_COMMAND, keep};
pub use output::note;
pub use process::{allow_many_files, start_logging};

type Result<T = ()> = std::result::Result<T, Error>;

/// Runs the command that this process was given.
pub fn main() -> ExitCode {
    let arguments = Arguments::from_arg_matches(&help::command().get_matches());
    conclude(dispatch(arguments.unwrap_or_else(|error| error.exit()).command))
}

/// Prints the error, if there is one, and gives the exit status.
pub fn conclude(outcome: Result) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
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
        Command::Ticket { job, file, revoke, .. } => {
            on_this_thread(jobs::ticket(&job, file.as_deref(), revoke))
        }
        Command::Ui(arguments) => on_this_thread(ui::ui(arguments)),
        Command::Completions { shell } => help::completions(shell),
        Command::Ready => {
            sateen_client::Job::connect().map_err(Error::bad_input)?.ready().map_err(Error::failed)
        }
        Command::Checkpoint(command) => checkpoint::dispatch(command),
        Command::Plugin(command) => plugin::dispatch(command),
        Command::Train(arguments) => train::train(*arguments),
        Command::Predict(arguments) => train::predict(arguments),
    }
}

fn on_this_thread(command: impl Future<Output = Result>) -> Result {
    sateen_wire::block_on(command)?
}
