//! What a container gets and uses: memory, its environment, files and its log.

use std::fs;
use std::io::{Cursor, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tar::EntryType;

use crate::harness::{GATED, IDLE, Outcome, Site, assert_contains};

/// Shell words that keep `megabytes` in memory, in a process of their own.
fn hog(megabytes: u32) -> String {
    format!("(head -c {megabytes}M /dev/zero; exec sleep 600) | tail -c {megabytes}M > /dev/null")
}

#[test]
fn a_container_over_its_memory_is_killed_whole_and_the_reason_is_shown() {
    let site = Site::new();
    let script =
        format!("echo $SATEEN_MEMORY $SATEEN_CPUS; {} & setsid sh -c \"{}\"", hog(40), hog(40));
    let app = site.app(&format!(
        "[groups.g]
        command = ['sh', '-c', '{script}']
        cpus = 0.5
        memory = '64MiB'
        reserved_memory = '16MiB'
        max_restarts = 0"
    ));
    let reason = "was killed for using more than its 64.0 MiB of memory";
    app.wait().exits(1, &format!("g/0 {reason}"));
    assert_eq!(
        json!([app.instance("g/0")["exit"], app.events("container-stopped")[0]["reason"]]),
        json!([reason, reason])
    );
    assert_eq!(app.log("g"), [format!("{} 0.5", 48 << 20)]);
    site.assert_no_process_is_left();
}

#[test]
fn status_reports_what_each_container_and_the_master_ask_for_and_use() {
    let site = Site::new();
    let app = site.app(&format!(
        "cluster.nodes = [{{ name = 'a', rack = 'r', cpus = 4, memory = '1GiB' }}]
        groups.hog = {{ command = ['sh', '-c', '{}'], cpus = 1.5, memory = '256MiB' }}
        groups.busy.command = ['sh', '-c', 'while :; do :; done']",
        hog(50)
    ));
    let hog = app.when("hog/0", |it| it["memory_bytes"].as_u64() > Some(50 << 20));
    assert!(hog["memory_bytes"].as_u64() < Some(100 << 20));
    assert_eq!(
        json!([hog["node"], hog["cpus"], hog["memory_limit_bytes"]]),
        json!(["a", 1.5, 256 << 20])
    );
    app.when("busy/0", |it| it["cpu_seconds"].as_f64() > Some(0.3));

    let status = app.status();
    assert!(
        status["master"]["memory_bytes"].as_u64() > Some(1 << 20)
            && status["master"]["cpu_seconds"].is_number()
    );
    let node = &status["nodes"][0];
    assert_eq!(
        json!([node["containers"], node["cpus_taken"], node["memory_taken_bytes"]]),
        json!([2, 1.5, 256 << 20])
    );
    assert_eq!(app.instance("hog/0")["restarts"], 0);
    assert_contains(site.sateen("status job").succeeds(), "MiB of 256.0 MiB");
}

#[test]
fn the_groups_environment_overrides_the_jobs_and_the_systems_overrides_both() {
    let site = Site::new();
    let app = site.prepare_app(
        "env = { B = 'job', C = 'job', SATEEN_GROUP = 'job', SATEEN_MEMORY = 'job' }
        [groups.g]
        command = ['sh', '-c', 'echo $A $B $C $SATEEN_GROUP $SATEEN_NODE ${SATEEN_MEMORY-unset}']
        env = { C = 'group', SATEEN_NODE = 'group' }",
    );
    let mut run = site.command("run job.toml");
    Outcome::of(
        run.envs(["A", "B", "C", "SATEEN_MEMORY"].map(|name| (name, "user"))).spawn().unwrap(),
    )
    .succeeds();
    assert_eq!(app.log("g"), ["user job group g local unset"]);
}

/// Each entry is a type, a name, and the content or the target of a link. No name is checked.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, name, content) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let content = if kind.is_file() {
            content
        } else {
            header.set_link_name_literal(content).map(|()| "").unwrap()
        };
        header.set_entry_type(kind);
        header.set_mode(0o4755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn zip(name: &str, content: &str) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(content.as_bytes()).unwrap();
    archive.finish().unwrap().into_inner()
}

#[test]
fn each_launch_gets_its_own_copy_of_the_files_as_they_were_at_the_start() {
    let site = Site::new();
    fs::create_dir(site.path("folder")).unwrap();
    site.write("folder/inner", "inner ");
    site.write("plain", "plain ");
    site.write("words.zip", zip("words/en", "zipped "));
    site.write(
        "tools.tar.gz",
        gzip(&tar(&[
            (EntryType::Regular, "./bin/greet", "#!/bin/sh\necho hello"),
            (EntryType::Link, "bin/same", "bin/greet"),
            (EntryType::Symlink, "greet", "bin/same"),
        ])),
    );
    let app = site.app(
        "[groups.g]
        command = ['sh', '-c', '''cd $SATEEN_FILES; echo $(cat plain folder/inner words/en; ./greet)
            echo spoilt > plain; chmod a-w folder; sateen ready; exec sleep 600''']
        files = ['plain', 'folder', 'words.zip', 'tools.tar.gz']
        ready = 'signalled'",
    );
    app.when("g/0", |it| it["ready"] == true);
    fs::remove_file(site.path("plain")).unwrap();
    site.sateen("scale job g=2").succeeds();
    site.sateen("restart job g/0").succeeds();
    site.sateen("stop job").succeeds();
    assert_eq!(app.log("g"), ["plain inner zipped hello"; 3]);
    assert!(!app.dir().staging().exists());
}

#[test]
fn an_archive_cannot_write_outside_its_folder() {
    let site = Site::new();
    let (folder, outside) =
        (site.path("").display().to_string(), site.path("outside").display().to_string());
    site.write("outside", "untouched");
    let file = |name| (EntryType::Regular, name, "overwritten");
    let mut damaged = gzip(&tar(&[file("a")]));
    *damaged.iter_mut().nth_back(6).unwrap() ^= 1;
    for (name, bytes, message) in [
        ("a.tar", tar(&[file("../../../../../../outside")]), "it leads outside its folder"),
        ("a.tar", tar(&[file(&outside)]), "it leads outside its folder"),
        ("a.zip", zip("../outside", "overwritten"), "it leads outside its folder"),
        ("a.zip", zip("..\\outside", "overwritten"), "it leads outside its folder"),
        (
            "a.tar",
            tar(&[(EntryType::Symlink, "up", &folder), file("up/outside")]),
            "up/outside: it leads through a link",
        ),
        ("a.tar", tar(&[(EntryType::Symlink, "it", &outside), file("it")]), "it: File exists"),
        ("a.tar", tar(&[(EntryType::Link, "it", &outside)]), "it leads outside its folder"),
        ("a.tar", tar(&[(EntryType::Fifo, "it", "")]), "it is no file, folder or link"),
        ("a.tgz", damaged, "checksum"),
        ("a.zip", b"no archive".to_vec(), "a.zip: "),
    ] {
        site.write(name, bytes);
        site.prepare_app(&format!("groups.g.{IDLE}\ngroups.g.files = ['{name}']"));
        for command in ["check", "run"] {
            assert_contains(
                site.sateen(&format!("{command} job.toml")).exits(2, message),
                "job.toml:3: cannot place ",
            );
        }
        assert_eq!(fs::read_to_string(&outside).unwrap(), "untouched");
    }
    site.sateen("run job.toml --set groups.g.files=['absent']").exits(2, "absent: No such file");
    assert!(site.home().jobs().is_empty());
}

#[test]
fn logs_are_rotated_and_keep_their_newest_lines_in_order() {
    let site = Site::new();
    let app = site.app(&format!(
        "logs = {{ file_size = '1MiB', files = 2 }}
        groups.gate.{GATED}
        groups.g = {{ command = ['seq', '100000'], after.gate = 'completed' }}"
    ));
    let follower = site.spawn("logs job g --follow");
    app.end("gate/0", 0);
    app.wait().succeeds();
    assert!(Outcome::of(follower).succeeds().ends_with("g/0 | 100000\n"));

    let kept: Vec<u32> = app.log("g").iter().map(|line| line.parse().unwrap()).collect();
    assert!(kept.len() > 10_000 && kept[0] > 50_000 && kept.iter().copied().eq(kept[0]..=100_000));
    let files = fs::read_dir(app.dir().containers().join("g/0")).unwrap().flatten();
    assert!(files.map(|file| file.metadata().unwrap().len()).sum::<u64>() < (2 << 20) + 10_000);
}
