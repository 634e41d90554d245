//! Follows the guides as a reader would, and checks the manual's links.
//!
//! A block of `sh` is run, and one of `text` holds lines that the block before it must have printed, with `…`
//! for anything. One with `file=PATH` after its language is written there, and one with `untested` is left out.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::harness::{SATEEN, Site, in_repository, process};

const ON_KUBERNETES: &str = "\n## On Kubernetes\n";
/// The Python package's tests follow the guide from here on.
const WITH_PYTHON: &str = "\n## With Python\n";

fn guide(name: &str) -> String {
    fs::read_to_string(in_repository(&format!("docs/guides/{name}.md"))).unwrap()
}

/// Each block's opening line, and its text.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

/// Columns can be of any width.
fn has_line(output: &str, pattern: &str) -> bool {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    output.lines().map(words).any(|line| {
        let after = |rest: &'_ str, part: &str| Some(rest.split_once(&words(part))?.1.to_owned());
        pattern.split('…').try_fold(line, |rest, part| after(&rest, part)).is_some()
    })
}

/// All blocks run in one shell, which stops at the first failure.
fn follow(site: &Site, page: &str, preface: &str) {
    const NEXT: &str = "== the next block";
    let (mut script, mut expected) = (format!("exec >output 2>&1\n{preface}\n"), vec![""]);
    for (opening, text) in blocks(page).filter(|(opening, _)| !opening.ends_with(" untested")) {
        match (opening, opening.split_once(" file=")) {
            (_, Some((_, path))) => {
                script += &format!("cat >{path} <<'END OF FILE'\n{text}END OF FILE\n")
            }
            ("sh", _) => {
                script += &format!("echo '{NEXT}'\n{text}");
                expected.push("");
            }
            ("text", _) => *expected.last_mut().unwrap() = text,
            _ => panic!("a block of `{opening}` is neither run nor marked `untested`"),
        }
    }
    // `cargo xtask generate` has installed a compiler with the Wasm target.
    let tools = [Path::new(SATEEN).with_file_name(""), in_repository("target/tools/bin")];
    let path =
        env::join_paths(tools.into_iter().chain(env::split_paths(&env::var("PATH").unwrap())));
    let mut bash = Command::new("timeout");
    bash.args(["--foreground", "600", "bash"]);
    bash.args(["-euo", "pipefail", "-c", &script]).current_dir(site.path("")).stdin(Stdio::null());
    bash.env("PATH", path.unwrap()).env("SATEEN_HOME", site.home().path()).env_remove("RUSTC");
    let status = bash.env("CARGO_TARGET_DIR", in_repository("plugins/target")).status().unwrap();
    process::kill_all(site.home().path(), "sateen\0ui\0");
    let output = fs::read_to_string(site.path("output")).unwrap();
    assert!(status.success() && expected.len() > 1, "{output}");
    for (output, lines) in output.split(NEXT).zip(expected) {
        for line in lines.lines() {
            assert!(has_line(output, line), "expected {line:?} in:{output}");
        }
    }
}

#[test]
#[ignore = "needs curl"]
fn the_guide_to_deploying_works() {
    // Below those that the kernel hands out, so the job's own sockets cannot take it meanwhile.
    let free = (9400..9900).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    let free = free.unwrap().to_string();
    follow(
        &Site::new(),
        guide("deploying").replace("9400", &free).split_once(ON_KUBERNETES).unwrap().0,
        "export no_proxy=127.0.0.1",
    );
}

#[test]
#[ignore = "needs `cargo xtask generate`"]
fn the_guide_to_writing_a_policy_works() {
    follow(&Site::new(), &guide("writing-a-policy"), "");
}

#[test]
#[ignore = "needs `cargo xtask generate`"]
fn the_guide_to_swapping_an_optimizer_works_in_rust() {
    let (site, page) = (Site::new(), guide("swapping-an-optimizer"));
    site.write("job.toml", blocks(&page).next().unwrap().1);
    follow(&site, page.split_once("## The same in Rust").unwrap().1, "");
}

#[test]
fn the_guide_to_daily_training_works_with_the_built_in_trainer() {
    follow(&Site::new(), guide("daily-training").split_once(WITH_PYTHON).unwrap().0, "");
}

pub(crate) fn follow_the_guide_to_kubernetes(site: &Site) {
    let page = guide("deploying");
    site.write("job.toml", blocks(&page).next().unwrap().1);
    let preface = format!("IMAGE=sateen:test NAMESPACE={}", site.namespace());
    follow(site, page.split_once(ON_KUBERNETES).unwrap().1, &preface);
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let pages_in = |folder: &str| {
        let files = fs::read_dir(in_repository(folder)).unwrap().map(|it| it.unwrap().path());
        files.map(|it| if it.is_dir() { it.join("README.md") } else { it })
    };
    let is_page = |path: &PathBuf| path.exists() && path.extension().is_some_and(|it| it == "md");
    let manual =
        Vec::from_iter(["docs", "docs/guides"].into_iter().flat_map(pages_in).filter(is_page));
    let readme = fs::read_to_string(in_repository("README.md")).unwrap();
    for page in &manual {
        let link = format!("]({}) |", page.strip_prefix(in_repository("")).unwrap().display());
        assert!(readme.contains(&link), "the README's table lacks {page:?}");
    }
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
        Some(
            title
                .replace(' ', "-")
                .replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), ""),
        )
    };
    for page in
        pages_in("examples").filter(is_page).chain(manual).chain([in_repository("README.md")])
    {
        let text = fs::read_to_string(&page).unwrap();
        let prose = String::from_iter(text.split("```").step_by(2));
        for link in prose.split("](").skip(1).filter_map(|it| it.split(')').next()) {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_place = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .filter_map(anchor)
                    .any(|it| it == place)
            };
            let leads =
                link.contains("://") || (target.exists() && (place.is_empty() || has_place()));
            assert!(leads, "{page:?} links to {link}");
        }
    }
}
