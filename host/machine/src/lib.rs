//! What every process needs of its machine: files that survive a crash, and its memory limit.

mod files;
pub mod memory;

pub use files::{at_path, folder_of, remove_folder, replace_with, write_atomically};
