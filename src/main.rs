//! One binary plays every role: the user's commands, and the processes that Sateen starts itself.

mod roles;

use std::env;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use roles::Role;

fn main() -> ExitCode {
    sateen_cli::allow_many_files();
    let first = env::args_os().nth(1).unwrap_or_default();
    match Role::has_subcommand(&first.to_string_lossy()) {
        true => sateen_cli::conclude(Role::parse().play()),
        false => sateen_cli::main(),
    }
}
