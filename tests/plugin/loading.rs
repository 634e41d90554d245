//! Files that are no fit plugin, the pin on a digest, and the cache of machine code.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::harness::{SGD, Site, assert_contains, in_repository};
use crate::plugin::optimizers::FAULTY;
use crate::plugin::swap::{Counter, running};

fn number(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn sized(head: &[u8], content: &[u8]) -> Vec<u8> {
    [head, &number(content.len()), content].concat()
}

/// One function of many loops and many variables, whose product is what a compiler must track.
fn compiler_bomb() -> Vec<u8> {
    const VARIABLES: usize = 49_000;
    let loops = b"\x03\x40\x20\x00\x0d\x00\x0b".repeat(40_000);
    let uses =
        Vec::from_iter((0..VARIABLES).flat_map(|it| [&[0x20], &number(it)[..], &[0x1a]].concat()));
    let body = [&[1], &number(VARIABLES)[..], &[0x7f], &loops, &uses, &[0x0b]].concat();
    let head = b"\0asm\x01\0\0\0\x01\x04\x01\x60\0\0\x03\x02\x01\0\x0a";
    sized(b"\0asm\x0d\0\x01\0\x01", &sized(head, &sized(&[1], &body)))
}

fn built_for(version: &[u8; 6]) -> Vec<u8> {
    let mut bytes = fs::read(in_repository("plugins/built/sgd.wasm")).unwrap();
    for start in 0..bytes.len() {
        if bytes[start..].starts_with(b"@1.0.0") {
            bytes[start..][..6].copy_from_slice(version);
        }
    }
    bytes
}

#[test]
fn a_swap_to_what_cannot_work_exits_2_and_the_job_never_notices() {
    let site = Site::new();
    site.write("text.wasm", "hello");
    site.write("bomb.wasm", compiler_bomb());
    site.write("major.wasm", built_for(b"@2.0.0"));
    site.write("minor.wasm", built_for(b"@1.7.0"));
    site.copy("plugins/built/pack.wasm", "policy.wasm");
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(2, 1, &[SGD]);
    let (counter, events) = (Counter::new(job.trainer(0)), || site.json_lines("events job").len());
    job.when_in("workers/0", "running");
    let before = (events(), running(&job));
    counter.during(|| {
        for (arguments, cause) in [
            ("default text.wasm", "it is not a WebAssembly file"),
            ("default absent.wasm", "No such file"),
            ("default gates/", "it is not a file"),
            ("default policy.wasm", "it is a placement policy, not an optimizer"),
            ("default spread", "is a placement policy, not an optimizer"),
            ("default adma", "did you mean `adam`?"),
            ("defualt adam", "`optimizers.default`"),
            (
                "default adam --param learning_rate=1",
                "no parameter `learning_rate`; did you mean `lr`?",
            ),
            ("default adam --param lr=fast", "`lr` of plugin `adam` must be a number"),
            ("default adam --param lr=-1", "must be at least 0"),
            ("default adam --param lr", "expected KEY=VALUE"),
            ("default major.wasm", "version 2.0.0 of `sateen:optimizer`, which is not supported"),
            ("default minor.wasm", "version 1.7.0"),
            ("default mine.wasm --param fault=nan", "returned NaN"),
            ("default bomb.wasm", "its compilation went past the limit"),
        ] {
            site.sateen(&format!("swap job {arguments}")).exits(2, cause);
        }
    });
    assert_eq!((events(), running(&job)), before);
    assert_eq!(counter.value(), counter.job.current_step().unwrap() as f32);
}

#[test]
fn a_pinned_plugin_must_have_its_digest() {
    let site = Site::new();
    site.copy("plugins/built/sgd.wasm", "mine.wasm");
    let about = site.sateen("plugin inspect mine.wasm").succeeds();
    let digits = about.lines().find_map(|line| line.strip_prefix("digest: sha256:")).unwrap();
    let pin =
        format!("optimizers.default.plugin = 'mine.wasm'\noptimizers.default.sha256 = '{digits}'");
    site.write("job.toml", format!("name = 'j'\n{pin}\ngroups.g.command = ['true']"));
    site.sateen("check job.toml").succeeds();
    site.sateen("check job.toml --set optimizers.default.sha256=abc").exits(2, "64 hexadecimal");
    site.copy("plugins/built/adam.wasm", "mine.wasm");
    assert_contains(site.sateen("run job.toml").exits(2, "but is pinned to"), "job.toml:3: ");
}

#[test]
fn machine_code_is_reused_only_while_it_is_whole_and_private() {
    let site = Site::new();
    let is_compiled_again = |change: &dyn Fn(&std::path::Path)| {
        let entry = fs::read_dir(site.home().cache()).unwrap().next().unwrap().unwrap().path();
        // Held open, so that a new file cannot get its number.
        let old = fs::File::open(&entry).unwrap();
        change(&entry);
        site.sateen("plugin test lion").succeeds();
        entry.metadata().unwrap().ino() != old.metadata().unwrap().ino()
    };
    site.sateen("plugin inspect lion").succeeds();
    assert_eq!(site.home().cache().metadata().unwrap().mode() & 0o777, 0o700);
    assert!(!is_compiled_again(&|_| ()));
    assert!(is_compiled_again(
        &|entry| fs::set_permissions(entry, Permissions::from_mode(0o666)).unwrap()
    ));
    assert!(is_compiled_again(&|entry| {
        let mut bytes = fs::read(entry).unwrap();
        bytes[5000] ^= 1;
        fs::write(entry, bytes).unwrap();
    }));
    fs::set_permissions(site.home().cache(), Permissions::from_mode(0o777)).unwrap();
    site.sateen("plugin test lion").exits(0, "is open to others");
}
