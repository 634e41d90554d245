//! The one binary that plays every role: command line, master, server, trainer and shim.

fn main() -> std::process::ExitCode {
    sateen_cli::main()
}
