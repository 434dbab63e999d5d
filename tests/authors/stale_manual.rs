//! The manual's snippets work as they stand. Those in Rust are doctests, the guide's diffs are in
//! `first_backend`, and the OpenCL kernel is in `tests/opencl`. The pages on bundles and on debugging have
//! tests of their own, and `host/python/tests` has those in Python.

use std::fs;
use std::process::Command;

use hotbay_test_support::{Fixture, Ran, Site, built_library, hotbay_path, snippets};
use serde_json::json;

use crate::builds::{c_backend, repository};

/// Runs a script in the site, with `hotbay` on the path. It must succeed.
fn run_script(site: &Site, script: &str) -> Ran {
    let script = format!("set -eo pipefail; hotbay() {{ \"$0\" \"$@\"; }}\n{script}");
    Ran::of(&mut site.wrapped(&["bash", "-c", &script], &[])).exits(0)
}

#[test]
fn no_snippet_goes_untested() {
    let tested = [
        ("README.md", &["python", "rust", "sh", "sh", "sh"][..]),
        ("docs/architecture.md", &["text", "text"]),
        ("docs/authors.md", &["sh", "diff", "diff", "diff"]),
        ("docs/bundles.md", &["text", "diff", "sh", "sh"]),
        ("docs/cli.md", &["sh"]),
        ("docs/configuration.md", &["jsonc"]),
        ("docs/debugging.md", &["sh"; 6]),
        ("docs/embedding.md", &["rust", "rust"]),
        ("docs/named-ops.md", &["rust", "sh"]),
        ("docs/opencl.md", &["c"]),
        ("docs/operating.md", &["text", "sh", "ini", "yaml"]),
        ("docs/python.md", &["sh", "python", "python", "python", "python", "toml"]),
        // CI runs this command, with fewer seeds.
        ("docs/rollouts.md", &["sh"]),
        ("docs/writing-ops.md", &["sh", "json"]),
    ];
    let names = fs::read_dir(repository("docs")).unwrap().map(|page| page.unwrap().file_name());
    let pages = names.map(|name| format!("docs/{}", name.display()));
    for page in pages.chain(["README.md".to_owned()]) {
        let text = fs::read_to_string(repository(&page)).unwrap();
        let found: Vec<_> =
            text.lines().filter_map(|line| line.strip_prefix("```")).step_by(2).collect();
        let expected = tested.iter().find(|(name, _)| *name == page).map_or(&[][..], |row| row.1);
        assert_eq!(found, expected, "{page}");
    }
}

#[test]
fn ci_runs_the_readmes_first_commands() {
    let ci = fs::read_to_string(repository(".ci/run")).unwrap();
    for line in snippets("README.md", "sh")[0].lines() {
        let command = line.split('#').next().unwrap().trim();
        assert!(ci.lines().any(|line| line.starts_with(command)), "{command}");
    }
}

/// Runs one of the README's demonstrations, and returns what it has printed. Each of its pauses
/// becomes a wait for the next of the `awaited` events.
fn demonstrate(index: usize, awaited: &str) -> String {
    let site = Site::new();
    fs::write(site.path("config.json"), "").unwrap();
    fs::create_dir(site.path("target")).unwrap();
    let release = hotbay_path().parent().unwrap().with_file_name("release");
    std::os::unix::fs::symlink(release, site.path("target/release")).unwrap();
    let patient = r#"sleep() {
            timeout 120 bash -c "until grep -q ${awaited[0]} log; do sleep 0.1; done" || kill %%
            awaited=("${awaited[@]:1}")
        }"#;
    let script = &snippets("README.md", "sh")[index];
    run_script(&site, &format!("exec > log; awaited=({awaited})\n{patient}\n{script}"));
    fs::read_to_string(site.path("log")).unwrap()
}

#[test]
#[ignore = "needs `cargo build --release`, bash and pkill"]
fn the_readmes_program_goes_on_when_its_worker_is_killed() {
    let log = demonstrate(2, "exercising recovered");
    let summary = log.lines().last().unwrap();
    assert!(summary.contains(" 0 failed, ") && summary.contains(" 0 wrong, "), "{log}");
    assert!(log.contains("SIGKILL") && log.contains(" kept, 0 lost"), "{log}");
}

#[test]
#[ignore = "needs `cargo build --release`, bash and make"]
fn the_readmes_live_swap_fails_no_call_and_turns_the_bad_build_away() {
    let log = demonstrate(1, "exercising swapped swap-failed");
    assert!(log.lines().last().unwrap().contains(" 0 failed, 0 wrong, 1 swap,"), "{log}");
    assert!(log.contains("add of f32 (length 258") && log.contains("[wrong-answer]"), "{log}");
}

#[test]
#[ignore = "needs bash"]
fn the_guides_commands_install_a_backend() {
    let site = Site::new();
    fs::copy(c_backend(&site, &[]), site.path("libacme.so")).unwrap();
    let ran = run_script(&site, &snippets("docs/authors.md", "sh")[0]);
    assert!(ran.stdout.lines().any(|line| line.contains("acme:0") && line.contains("healthy")));
}

#[test]
#[ignore = "needs bash"]
fn the_compute_examples_write_their_results() {
    let site = Site::with_cpu();
    for (name, value) in [("A", 2.0_f32), ("B", 3.0), ("X", 4.0), ("Y", 0.0)] {
        let array = hotbay_test_support::npy("<f4", &[1, 1], &[value]);
        fs::write(site.path(format!("{name}.npy")), array).unwrap();
    }
    run_script(&site, &snippets("docs/cli.md", "sh")[0]);
    for (name, value) in [("C", 5.0_f32), ("Z", 10.0), ("S", 4.0), ("OUT", 8.0)] {
        let array = fs::read(site.path(format!("{name}.npy"))).unwrap();
        assert!(array.ends_with(&value.to_le_bytes()), "{name}");
    }
}

#[test]
#[ignore = "needs bash and make"]
fn the_commands_for_named_ops_write_their_results() {
    let site = Site::with_cpu();
    site.install("libattention.so", &fs::read(built_library("hotbay_attention")).unwrap());
    for (name, shape) in [("Q", &[1, 1, 1][..]), ("K", &[1; 3]), ("V", &[1; 3]), ("X", &[1])] {
        let array = hotbay_test_support::npy("<f4", shape, &[4.0_f32]);
        fs::write(site.path(format!("{name}.npy")), array).unwrap();
    }
    for (page, name, value) in [("named-ops", "OUT", 4.0_f32), ("writing-ops", "Y", 12.0)] {
        run_script(&site, &snippets(&format!("docs/{page}.md"), "sh")[0]);
        let array = fs::read(site.path(format!("{name}.npy"))).unwrap();
        assert!(array.ends_with(&value.to_le_bytes()), "{name}");
    }
}

#[test]
fn the_sample_definition_is_admitted() {
    let site = Site::new();
    let definition = &snippets("docs/writing-ops.md", "json")[0];
    let definition: serde_json::Value = serde_json::from_str(definition).unwrap();
    let plugin = Fixture::new(1).manifest("named_ops", json!([definition]));
    fs::write(site.path("libpool.so"), plugin.bytes()).unwrap();
    let shown = site.run(&["inspect", "libpool.so"]).exits(0).stdout;
    assert!(shown.contains("acme.pool/1"), "{shown}");
}

#[test]
fn the_sample_config_takes_effect() {
    let site = Site::with_cpu();
    fs::write(site.path("config.json"), &snippets("docs/configuration.md", "jsonc")[0]).unwrap();
    let devices = site.run(&["devices", "--json"]).exits(0).json();
    assert_eq!(devices[0]["details"]["threads"], 2);
}

#[test]
#[ignore = "needs bash, curl and jq"]
fn the_rollout_is_confirmed_and_rolled_back() {
    let site = Site::new();
    let build = |version| Fixture::gpu(version).manifest("id", json!("cuda")).bytes();
    site.install("libhotbay_cuda-1.0.0.so", &build(0));
    fs::write(site.path("libhotbay_cuda-1.1.0.so"), build(1)).unwrap();
    let mut host = site.serve(&["--listen", "127.0.0.1:0"]);
    let address = host.events.expect("listening")["address"].clone();
    let script = snippets("docs/operating.md", "sh")[0]
        .replace("/srv/plugins", "plugins")
        .replace("localhost:9464", address.as_str().unwrap());
    let lines: Vec<_> = script.lines().collect();
    host.events
        .expect_where("state", |event| event["plugin"] == "cuda" && event["to"] == "running");
    run_script(&site, lines[0]);
    assert_eq!(host.events.expect("swapped")["version"], "1.1.0");
    let shown = run_script(&site, lines[1]).stdout;
    let plugins = serde_json::Deserializer::from_str(&shown).into_iter::<serde_json::Value>();
    let cuda = plugins.map(Result::unwrap).find(|plugin| plugin["id"] == "cuda").unwrap();
    assert_eq!([&cuda["wanted"]["version"], &cuda["serving"]["version"]], ["1.1.0"; 2], "{shown}");
    run_script(&site, lines[2]);
    assert_eq!(host.events.expect("rolled-back")["version"], "1.0.0");
    run_script(&site, lines[3]);
    assert_eq!(host.events.expect("swapped")["version"], "1.1.0");
}

/// Only their command lines and routes: neither systemd nor Kubernetes runs here.
#[test]
#[ignore = "needs curl"]
fn the_service_files_start_a_host_that_answers() {
    let [unit, pod] = ["ini", "yaml"].map(|kind| snippets("docs/operating.md", kind).remove(0));
    let after = |text: &str, start: &str, end: char| -> Vec<String> {
        let parts = text.split(start).skip(1);
        parts.map(|rest| rest.split(end).next().unwrap().replace([',', '"'], "")).collect()
    };
    let routes = after(&pod, "httpGet: { path: ", ',');
    assert_eq!(routes.len(), 2);
    for line in [after(&unit, "/hotbay run", '\n'), after(&pod, "args: [run", ']')].concat() {
        let site = Site::new();
        site.install("libgpu.so", &Fixture::gpu(1).bytes());
        let local = |word| match word {
            "/srv/plugins" | "/plugins" => "plugins",
            "/etc/hotbay.json" => "config.json",
            port if port.ends_with(":9464") => "127.0.0.1:0",
            other => other,
        };
        let args: Vec<_> =
            line.split_whitespace().filter(|&word| word != "--json").map(local).collect();
        let mut host = site.serve(&args);
        let address = host.events.expect("listening")["address"].clone();
        for route in &routes {
            let url = format!("{}{route}", address.as_str().unwrap());
            Ran::of(Command::new("curl").args(["--fail", "--retry", "8", &url])).exits(0);
        }
    }
}
