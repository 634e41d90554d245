//! Finds the files that `--data` and `--test` name, and tells them apart by their content.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3Default;

use crate::Result;
use crate::reader::in_file;

/// The most input files. Each trainer reads the start of every one before it trains.
const MAX_FILES: usize = 100_000;

/// Expands glob patterns in the order given, with sorted matches, so that runs are reproducible.
pub(crate) fn expand(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for path in given {
        let is_pattern = |text: &&str| text.contains(['*', '?', '[']) && !path.exists();
        match path.to_str().filter(is_pattern) {
            Some(pattern) => paths.extend(matches(pattern).map_err(|why| in_file(path, why))?),
            None => paths.push(path.clone()),
        }
        if paths.len() > MAX_FILES {
            return Err(in_file(path, format!("there can be at most {MAX_FILES} files")));
        }
    }
    let Some(odd) = paths.iter().find(|path| path.exists() && !path.is_file()) else {
        return Ok(paths);
    };
    Err(match odd.is_dir() {
        true => in_file(odd, format!("it is a folder; {:?} names its files", odd.join("*"))),
        false => in_file(odd, "not a regular file, which every trainer could read again"),
    })
}

/// A hash of all the file's bytes. It has 53 bits, so that every reader of JSON keeps it exactly.
pub(crate) fn fingerprint(path: &Path) -> Result<u64> {
    let (mut hash, mut buffer) = (Xxh3Default::new(), vec![0; 1 << 16]);
    let mut file = File::open(path).map_err(|error| in_file(path, error))?;
    while let read @ 1.. = file.read(&mut buffer).map_err(|error| in_file(path, error))? {
        hash.update(&buffer[..read]);
    }
    Ok(hash.digest() >> 11)
}

/// A short name for these files, for use in messages.
pub(crate) fn name(paths: &[PathBuf]) -> String {
    let first = paths.first().map(|path| path.display().to_string()).unwrap_or_default();
    if paths.len() > 1 { format!("{first} and {} more", paths.len() - 1) } else { first }
}

fn matches(pattern: &str) -> std::result::Result<Vec<PathBuf>, String> {
    // The glob crate's option to skip hidden files panics on a name that is not UTF-8.
    let is_hidden = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let is_wanted =
        |path: &PathBuf| !path.is_dir() && (!is_hidden(path) || is_hidden(Path::new(pattern)));
    let found = glob::glob(pattern)
        .map_err(|error| format!("no file has this name, and as a pattern: {}", error.msg))?;
    let wanted = found.filter(|found| found.as_ref().map_or(true, is_wanted)).take(MAX_FILES + 1);
    let mut paths: Vec<PathBuf> =
        wanted.collect::<std::result::Result<_, _>>().map_err(|error| error.to_string())?;
    paths.sort();
    if paths.is_empty() { Err("no file matches this pattern".into()) } else { Ok(paths) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_pattern_gives_its_files_in_order_unless_a_file_has_its_name() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("folder")).unwrap();
        for name in ["b", "a1", "a[1]", ".a.crc", "folder/c"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let names = |given: &[&str]| {
            let paths = expand(&Vec::from_iter(given.iter().map(|it| folder.path().join(it))));
            let text = paths.map_or_else(|error| error.to_string(), |paths| format!("{paths:?}"));
            text.replace(&format!("{}/", folder.path().display()), "").replace('"', "")
        };
        assert_eq!(names(&["*"]), "[a1, a[1], b]");
        assert_eq!(
            names(&["b", "a[1]", "a[0-9]", "**/c", ".a*"]),
            "[b, a[1], a1, folder/c, .a.crc]"
        );
        assert_eq!(names(&["b", "*.csv"]), "*.csv: no file matches this pattern");
        assert!(names(&["a["]).starts_with("a[: no file has this name, and as a pattern: "));
    }
}
