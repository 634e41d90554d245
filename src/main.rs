//! One binary plays every role: the user's commands, and the processes that Sateen starts itself.

mod roles;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    sateen_cli::allow_many_files();
    match roles::Role::try_parse() {
        Ok(role) => sateen_cli::conclude(role.play()),
        Err(_) => sateen_cli::main(),
    }
}
