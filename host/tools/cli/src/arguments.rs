//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use sateen_jobs::Resume;
use sateen_model::Dtype;

use crate::live::{LiveCommand, selector};
use crate::plugin::PluginCommand;
use crate::train::{PredictArguments, TrainArguments};
use crate::ui::UiArguments;

/// An elastic parameter server with its own application master.
#[derive(Parser)]
#[command(name = "sateen", version, after_help = AFTER_HELP)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

const AFTER_HELP: &str = "\
Start with: sateen init && sateen run job.toml
Jobs keep their state under SATEEN_HOME (default: ~/.local/state/sateen).
Exit status: 0 done, 1 the job or the operation failed, 2 bad input and nothing changed.";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write job.toml, a job that trains on generated clicks
    Init {
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Validate a job file and its plugins
    Check(JobFileArguments),
    /// Run a job to its end; Ctrl-C stops it
    Run {
        #[command(flatten)]
        file: JobFileArguments,
        /// Return once the other commands can reach the job
        #[arg(long)]
        detach: bool,
        #[command(flatten)]
        resume: ResumeArguments,
        /// Print what the job would ask of Kubernetes or Slurm, and start nothing
        #[arg(long, conflicts_with_all = ["detach", "checkpoint"])]
        dry_run: bool,
    },
    /// List jobs, running or finished
    List {
        /// Print a JSON array of their statuses
        #[arg(long)]
        json: bool,
    },
    /// Show a job's state, containers and metrics
    Status {
        job: String,
        /// Show it again as it changes, until the job ends
        #[arg(short, long)]
        watch: bool,
        /// Print a JSON object; with --watch, one a line
        #[arg(long)]
        json: bool,
    },
    /// Show what has happened in a job
    Events {
        job: String,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Print a JSON object for each event
        #[arg(long)]
        json: bool,
    },
    /// Show what a job's containers wrote, in the order of time
    Logs {
        job: String,
        /// Only these, such as `workers/0`, `servers` or `master`
        #[arg(value_name = "GROUP[/ID]", value_parser = selector)]
        containers: Option<(String, Option<u32>)>,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Print a JSON object for each line
        #[arg(long)]
        json: bool,
    },
    /// Wait for a job's end, and exit with 0 if it completed
    Wait { job: String },
    /// Stop a job in order, saving a last checkpoint
    Stop {
        job: String,
        /// Kill its containers at once, and save nothing
        #[arg(long)]
        force: bool,
    },
    #[command(flatten)]
    Live(LiveCommand),
    /// Write what a trainer or a reader on another machine needs to connect
    Ticket {
        job: String,
        /// Only its owner can read it
        #[arg(required_unless_present = "revoke_all")]
        file: Option<PathBuf>,
        /// Revoke the ticket in FILE instead, and end its connections
        #[arg(long)]
        revoke: bool,
        /// Revoke all of the job's tickets
        #[arg(long, conflicts_with_all = ["file", "revoke"])]
        revoke_all: bool,
    },
    /// Serve a job's dashboard, HTTP routes and Prometheus metrics, until Ctrl-C
    Ui(UiArguments),
    /// Save, inspect or export a checkpoint
    #[command(subcommand)]
    Checkpoint(CheckpointCommand),
    /// Write, build, test and inspect plugins
    #[command(subcommand)]
    Plugin(PluginCommand),
    /// The built-in trainer, used as a group's command
    Train(Box<TrainArguments>),
    /// Print the built-in trainer's probability for each record, one a line
    Predict(PredictArguments),
    /// In a container: say that it is ready, for a group with ready = "signalled"
    Ready,
    /// Print a shell's script for completing commands
    Completions { shell: Shell },
}

#[derive(Args)]
pub(crate) struct JobFileArguments {
    /// The job file
    pub(crate) file: PathBuf,
    /// Override a key of the file, such as servers.instances=3
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub(crate) overrides: Vec<String>,
}

#[derive(Args)]
pub(crate) struct ResumeArguments {
    /// Go on from this checkpoint, or from the job's newest in this folder
    #[arg(long, value_name = "DIR", group = "checkpoint")]
    resume: Option<PathBuf>,
    /// As --resume, for new data: the model and the step go on, and the data begins anew
    #[arg(long, value_name = "DIR", group = "checkpoint")]
    warm_start: Option<PathBuf>,
    /// Take a stored parameter under another name; a closing * stands for the rest of a name
    #[arg(long, value_name = "OLD=NEW", requires = "checkpoint", value_parser = old_and_new)]
    rename: Vec<(String, String)>,
    /// Leave a stored parameter out; a closing * stands for the rest of a name
    #[arg(long, value_name = "NAME", requires = "checkpoint")]
    drop: Vec<String>,
}

impl ResumeArguments {
    /// `None` for a fresh start, without a checkpoint.
    pub(crate) fn into_resume(self) -> Option<Resume> {
        let is_warm_start = self.warm_start.is_some();
        let from = self.resume.or(self.warm_start)?;
        Some(Resume { from, is_warm_start, renames: self.rename, drops: self.drop })
    }
}

fn old_and_new(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.split_once('=').ok_or("expected OLD=NEW, such as items=item")?;
    Ok((old.into(), new.into()))
}

#[derive(Subcommand)]
pub(crate) enum CheckpointCommand {
    /// Add a checkpoint of a running job to the folder DIR, and print its path
    Save { job: String, dir: PathBuf },
    /// Verify and describe a checkpoint, or the newest in a folder
    Inspect {
        dir: PathBuf,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Write a checkpoint's weights to a safetensors file
    Export {
        dir: PathBuf,
        file: PathBuf,
        /// The type of the tables' rows: float32, float16, bfloat16, or int8 with a scale for each row
        #[arg(long, value_name = "TYPE", default_value = "float32")]
        dtype: Dtype,
    },
}
