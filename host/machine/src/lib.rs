//! What every process needs of its machine: its name, files that survive a crash, and its memory.

mod files;
pub mod memory;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

pub use files::{at_path, folder_of, remove_folder, replace_with, write_atomically};

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The path of this binary at the first call. Later, Linux would name a file that has been replaced.
pub fn own_binary() -> io::Result<&'static Path> {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    env::current_exe().map(|now| &**PATH.get_or_init(|| now))
}
