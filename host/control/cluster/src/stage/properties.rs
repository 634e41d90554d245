//! Archives, on seeded input and at their limits.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use sateen_cases::{Case, check, scratch};
use zip::write::SimpleFileOptions;

use super::*;

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files(case: &mut Case) -> Files {
    let file = |case: &mut Case| {
        // Past 100 bytes, a name has an entry of its own.
        let (folder, padding) =
            (case.pick(&["", "d/", "d/é e/"]), "n".repeat(case.pick(&[1, 120])));
        (format!("{folder}{}{padding}", case.name()).into(), case.bytes(..700))
    };
    case.list(1..4, file).into_iter().collect()
}

fn tar(files: &Files) -> Vec<u8> {
    let (folder, archive) = (scratch(), tempfile::NamedTempFile::new().unwrap());
    for (name, content) in files {
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), content).unwrap();
    }
    let names = Vec::from_iter(files.keys().cloned());
    pack(folder.path(), &names, |_| false, u64::MAX, archive.path()).unwrap();
    fs::read(archive).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zip(files: &Files) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files {
        writer.start_file_from_path(name, SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// Checks that nothing is written beside the folder, and that an error names the archive.
fn unpack(name: &str, bytes: &[u8]) -> Result<Files, String> {
    let site = scratch();
    let (archive, folder) = (site.path().join(name), site.path().join("folder"));
    fs::write(&archive, bytes).and(fs::create_dir(&folder)).unwrap();
    let outcome = stage(&archive, &folder).map_err(|error| error.to_string());
    assert_eq!(fs::read_dir(&site).unwrap().count(), 2);
    outcome.inspect_err(|why| assert!(why.starts_with(archive.to_str().unwrap())))?;
    let (mut open, mut files) = (vec![folder.clone()], Files::new());
    while let Some(path) = open.pop() {
        match fs::symlink_metadata(&path).unwrap() {
            it if it.is_dir() => {
                open.extend(fs::read_dir(path).unwrap().map(|it| it.unwrap().path()))
            }
            it if it.is_file() => {
                files.insert(path.strip_prefix(&folder).unwrap().into(), fs::read(path).unwrap());
            }
            _ => {}
        }
    }
    Ok(files)
}

#[test]
fn an_archive_gives_its_files_and_no_content_that_fails_a_checksum() {
    check(60, |case| {
        let files = files(case);
        let tar = tar(&files);
        for (name, whole) in [("a.tgz", gzip(&tar)), ("a.tar", tar), ("a.zip", zip(&files))] {
            assert_eq!(unpack(name, &whole).unwrap(), files);
            for _ in 0..6 {
                let Ok(other) = unpack(name, &case.damage(&whole)) else { continue };
                match name {
                    "a.tgz" => assert_eq!(other, files),
                    // Its checksums do not cover names.
                    "a.zip" => {
                        assert!(other.values().all(|it| files.values().any(|own| own == it)))
                    }
                    _ => {}
                }
            }
        }
    });
}

#[test]
fn what_claims_to_be_past_a_limit_is_refused_before_it_is_read() {
    let claim = |kind, size: u64, content: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_path("large").unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(size);
        header.set_cksum();
        unpack("a.tgz", &gzip(&[header.as_bytes(), content].concat())).unwrap_err()
    };
    let large = claim(EntryType::Regular, MAX_BYTES + 1, b"");
    assert!(large.ends_with("large: the limits are 16 GiB and 500000 entries"), "{large}");
    let long = claim(EntryType::GNULongName, MAX_BYTES, &vec![b'n'; 2 << 20]);
    assert!(long.ends_with("an entry's name and attributes can take at most 1 MiB"), "{long}");
}
