//! The store: names, archives, removal, and what a kill, a race or a full disk leaves.

use super::layout::{Entry, Layer, TestImage, digest, gzip, write_layout, zstd};
use super::mock::Registry;
use super::stored::{count, listing, store};
use crate::harness::{Running, Scene, children_of, eventually, run, signal, status_field};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, lchown};

fn image(text: &str) -> TestImage {
    TestImage::new([Layer::new().file("base", "base"), Layer::new().file("top", text)])
}

#[track_caller]
fn command(scene: &Scene, arguments: &[&str]) -> String {
    scene.run(&[&["image"], arguments].concat()).output()
}

fn add(scene: &Scene, image: &TestImage, name: &str) {
    command(scene, &["tag", &image.write_layout(scene, "../layout"), name]);
}

fn counts(scene: &Scene) -> [usize; 4] {
    ["images", "indexes", "layers", "tmp"].map(|directory| count(scene, directory))
}

fn members(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let read = |mut entry: tar::Entry<'_, _>| {
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().to_str().unwrap().into(), bytes)
    };
    tar::Archive::new(archive).entries().unwrap().map(Result::unwrap).map(read).collect()
}

/// A pull that has stored its small layer, and waits for the rest of its large one.
fn stalled_pull(scene: &Scene) -> (Registry, String, TestImage, Running) {
    let image =
        TestImage::new([Layer::new().file("base", "base"), Layer::new().file("large", vec![7; 3 << 20])]);
    let registry = Registry::start();
    let name = registry.add("a", "v", &image);
    registry
        .intercept(|_, reply| if reply.body.len() > 1 << 20 { reply.stalling_after(2 << 20) } else { reply });
    let pull = Running::start(&mut scene.cloison(&["image", "pull", &name]));
    let has_blob =
        |directory: fs::DirEntry| directory.path().join("blob").metadata().is_ok_and(|it| it.len() > 4096);
    let entries = |path| fs::read_dir(path).into_iter().flatten().flatten();
    eventually(|| {
        count(scene, "layers") == 1
            && entries(store(scene).join("tmp")).any(|it| entries(it.path()).any(has_blob))
    });
    (registry, name, image, pull)
}

seccomp_test!(a_layer_is_stored_once_whatever_its_compression, |scene| {
    for (name, compress) in [("plain", <[u8]>::to_vec as fn(&[u8]) -> _), ("gzip", gzip), ("zstd", zstd)] {
        let source = image(name).compressed(compress).write_layout(scene, name);
        assert_eq!(command(scene, &["pull", &source]), image(name).id());
        assert_eq!(listing(scene, &image(name).id())[1], format!("top 100644 0:0 {name}"));
    }
    add(scene, &image("gzip").config(json!({"Cmd": "word", "Volumes": {"/v": null}})), "same-layers");
    assert_eq!(counts(scene), [4, 3, 4, 0]);
    assert_eq!(store(scene).metadata().unwrap().mode() & 0o777, 0o700);
});

seccomp_test!(a_layout_is_read_by_tag_and_only_once, |scene| {
    write_layout(&scene.path("layout"), &[("a", &image("a")), ("b", &image("b"))]);
    scene.run(&["image", "pull", "oci:layout"]).assert_refused(125, "add one of these after a colon: a, b");
    scene.run(&["image", "pull", "oci:layout:c"]).assert_refused(125, "it has no tag c, only: a, b");
    assert_eq!(command(scene, &["pull", "oci:layout:b"]), image("b").id());
    let layer = scene.path("layout/blobs").join(digest(&image("a").layers[1]).replace(':', "/"));
    fs::remove_file(&layer).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &layer, 0o644.into()).unwrap();
    scene.run(&["image", "pull", "oci:layout:a"]).assert_refused(125, "is not a regular file");
    fs::remove_dir_all(scene.path("layout/blobs")).unwrap();
    assert_eq!(command(scene, &["pull", "oci:layout:b"]), image("b").id());
});

seccomp_test!(names_are_listed_moved_and_removed, |scene| {
    let (mut first, second) = (image("1"), image("2"));
    first.configuration["created"] = "2020-01-02T03:04:05Z".into();
    add(scene, &first, "task");
    add(scene, &second, "other");
    let (short, id) = (&first.id()[7..19], first.id());
    command(scene, &["tag", short, "registry.test:5/a/b:v"]);
    let table = command(scene, &["list"]);
    let rows: Vec<_> =
        table.lines().map(|row| Vec::from_iter(row.split_whitespace().take(4)).join(" ")).collect();
    assert_eq!(
        rows[1..3],
        [format!("task latest {short} 2020-01-02"), format!("registry.test:5/a/b v {short} 2020-01-02")]
    );
    let listed: Value = serde_json::from_str(&command(scene, &["list", "--json"])).unwrap();
    assert_eq!(
        listed["images"][1]["names"],
        json!([{"name": "other:latest", "digest": digest(&second.manifest())}])
    );
    let inspected: Value =
        serde_json::from_str(&command(scene, &["inspect", "docker.io/library/task"])).unwrap();
    assert_eq!((&inspected["id"], &inspected["config"]), (&json!(id), &first.configuration));

    scene.run(&["image", "tag", "task", "Task"]).assert_refused(125, "is not a name for an image");
    scene.run(&["image", "tag", "absent", "b"]).assert_refused(125, "there is no image absent");
    scene.run(&["image", "remove", short]).assert_refused(125, "has several names");
    assert_eq!(command(scene, &["remove", "task"]), "Untagged task:latest");
    assert_eq!(command(scene, &["rm", &id]), format!("Untagged registry.test:5/a/b:v\nRemoved {id}"));
    assert_eq!(counts(scene), [1, 1, 2, 0]);
    add(scene, &first, "other");
    assert!(command(scene, &["prune"]).starts_with(&format!("Removed {}\nFreed ", second.id())));
    assert_eq!(listing(scene, &id).len(), 2);
    let outcome = scene.run(&["image", "remove", "absent", "other"]);
    assert_eq!((outcome.status, counts(scene), count(scene, "sources")), (Some(125), [0; 4], 0));
});

seccomp_test!(save_gives_back_the_very_tars, |scene| {
    let mut odd = Layer::new().with(Entry::file("a", "text").pax("comment", "kept")).tar();
    // Bytes in the padding, and after the end.
    odd[3 * 512 + 100] = b'!';
    odd.extend(b"trailing");
    let unended = Layer::new().file("b", "b").tar()[..513].to_vec();
    let sparse = include_bytes!("../../fuzz/seeds/layer/sparse-pax").to_vec();
    let odd = TestImage::of_tars(vec![odd, unended, sparse]);
    add(scene, &odd.clone().compressed(gzip), "odd:1");
    add(scene, &image(""), "registry.test/b");
    command(scene, &["save", "-o", "saved.tar", "odd:1", "registry.test/b", "odd:1"]);
    let saved = members(&fs::read(scene.path("saved.tar")).unwrap());
    assert!(
        odd.blobs()
            .iter()
            .all(|(digest, blob)| saved[&format!("blobs/{}", digest.replace(':', "/"))] == *blob)
    );
    let script =
        "cloison image save odd:1 registry.test/b | cmp - saved.tar; cloison image prune -a >/dev/null
                  cat saved.tar | cloison image load";
    assert_eq!(
        scene.host_shell(script).output(),
        "Loaded image: odd:1\nLoaded image: registry.test/b:latest"
    );
    assert_eq!(command(scene, &["pull", "docker-archive:saved.tar:odd:1"]), odd.id());
    scene.run(&["image", "pull", "docker-archive:saved.tar"]).assert_refused(125, "it has several images");

    let blob = store(scene).join("layers").join(&digest(&odd.layers[0])[7..]).join("blob");
    fs::remove_file(&blob).and_then(|()| fs::write(&blob, [1; 4096])).unwrap();
    scene.run(&["image", "save", "-o", "saved.tar", "odd:1"]).assert_refused(125, "is damaged");
    assert!(members(&fs::read(scene.path("saved.tar")).unwrap()) == saved);
    assert_eq!(fs::read_dir(&scene.workspace).unwrap().count(), 1);
});

seccomp_test!(load_takes_each_kind_of_archive, |scene| {
    let image = image("");
    let list = json!([{"Config": "c.json", "RepoTags": ["old:1"], "Layers": ["1/layer.tar", "2/layer.tar"]}]);
    let docker =
        Layer::new().symlink("1/layer.tar", "../0/layer.tar").file("./0/layer.tar", &image.layers[0]);
    let docker =
        docker.file("2/layer.tar", gzip(&image.layers[1])).file("c.json", image.configuration.to_string());
    let docker = docker.file("manifest.json", list.to_string()).tar();
    write_layout(&scene.path("layout"), &[("registry.test/oci:2", &image)]);
    let mut oci = tar::Builder::new(Vec::new());
    oci.append_dir_all(".", scene.path("layout")).unwrap();
    let oci = oci.into_inner().unwrap();
    for (archive, name) in
        [(gzip(&docker), "old:1"), (docker.clone(), "old:1"), (zstd(&oci), "registry.test/oci:2")]
    {
        scene.write("archive", archive);
        assert_eq!(command(scene, &["load", "-i", "archive"]), format!("Loaded image: {name}"));
        assert_eq!(command(scene, &["rm", name]), format!("Untagged {name}\nRemoved {}", image.id()));
    }
    let outside = Layer::new().symlink("manifest.json", "../../layout/index.json").tar();
    for (archive, cause) in
        [(&docker[..2000], "truncated"), (&outside, "no manifest.json"), (&[7; 600], "not a tar")]
    {
        scene.write("archive", archive);
        scene.run(&["image", "load", "-i", "archive"]).assert_refused(125, cause);
    }
});

seccomp_test!(an_archive_that_is_rewritten_is_imported_again, |scene| {
    for text in ["1", "2"] {
        add(scene, &image(text), "a");
        scene.host_shell("cloison image save a > a.tar; touch -d @1 a.tar; cloison image rm a").output();
        let before = count(scene, "sources");
        eventually(|| {
            command(scene, &["pull", "docker-archive:a.tar"]) == image(text).id()
                && count(scene, "sources") > before
        });
    }
});

seccomp_test!(layers_are_parsed_in_a_jail, |scene| {
    let (_registry, _, _, pull) = stalled_pull(scene);
    let [importer] = children_of(pull.child.id())[..] else { panic!("no importer") };
    eventually(|| children_of(importer).len() == 1);
    let job = children_of(importer)[0];
    let field = |name| status_field(job, name).unwrap();
    assert_eq!([field("Seccomp"), field("NoNewPrivs"), field("CapEff")], ["2", "1", "0000000000000000"]);
    assert!(field("Uid") != "0" && status_field(pull.child.id(), "Threads").unwrap() == "1");
    let mounts = fs::read_to_string(format!("/proc/{job}/mountinfo")).unwrap();
    assert!(mounts.lines().count() == 1 && mounts.contains("tmpfs empty ro"), "{mounts}");
    // The standard three, the tar, the blob and the headers.
    assert_eq!(fs::read_dir(format!("/proc/{job}/fd")).unwrap().count(), 6);
});

seccomp_test!(a_killed_pull_leaves_only_what_the_next_removes, |scene| {
    let (registry, name, image, pull) = stalled_pull(scene);
    command(scene, &["prune", "--all"]);
    assert_eq!(counts(scene), [0, 0, 1, 1]);
    let importers = children_of(pull.child.id());
    let started: Vec<_> =
        importers.iter().flat_map(|pid| children_of(*pid)).chain(importers.clone()).collect();
    signal(pull.child.id(), Signal::KILL);
    pull.finish();
    eventually(|| started.iter().all(|pid| status_field(*pid, "State").is_none()));
    assert_eq!((command(scene, &["list", "-q"]).as_str(), counts(scene)), ("", [0, 0, 1, 1]));
    registry.intercept(|_, reply| reply);
    assert_eq!((command(scene, &["pull", &name]), counts(scene)), (image.id(), [1, 1, 2, 0]));
    assert_eq!(registry.requests(&digest(&image.layers[0])).len(), 1);
});

seccomp_test!(an_image_that_is_in_use_stays, |scene| {
    let image = TestImage::new([Layer::new().file("large", vec![7; 3 << 20]), Layer::new().file("last", "")]);
    add(scene, &image, "used");
    // This holds the image until its output is read.
    let mut save = Running::start(&mut scene.cloison(&["image", "save", "used"]));
    let lock = store(scene).join("images").join(&image.id()[7..]).join("lock").metadata().unwrap().ino();
    eventually(|| fs::read_to_string("/proc/locks").unwrap().contains(&format!(":{lock} ")));
    scene.run(&["image", "remove", "used"]).assert_refused(125, "is in use");
    assert_eq!(command(scene, &["prune", "--all"]), "Freed 0 B");
    assert_eq!(command(scene, &["remove", "--force", "used"]), "Untagged used:latest");
    assert!(save.child.try_wait().unwrap().is_none());
    assert_eq!((save.finish().status, counts(scene)), (Some(0), [1, 1, 2, 0]));
    command(scene, &["prune"]);
    assert_eq!(counts(scene), [0; 4]);
});

seccomp_test!(imports_and_removals_may_race, |scene| {
    write_layout(&scene.path("layout"), &[("a", &image("a").compressed(gzip)), ("b", &image("b"))]);
    let script =
        "repeat() { for round in 1 2 3 4 5 6; do cloison image \"$@\" >/dev/null || echo failed; done; }
        for tag in a b; do repeat save oci:layout:$tag & repeat tag oci:layout:$tag name & done
        { repeat prune --all; repeat prune --all; repeat prune --all; } & wait";
    let outcome = scene.host_shell(script);
    assert_eq!((outcome.stderr.as_str(), outcome.stdout.as_str()), ("", ""));
    command(scene, &["prune", "--all"]);
    assert_eq!(counts(scene), [0; 4]);
});

seccomp_test!(a_full_disk_leaves_the_store_whole, |scene| {
    scene.make_directory("../home/.local");
    let flags = rustix::mount::MountFlags::empty();
    rustix::mount::mount("none", scene.path("../home/.local"), "tmpfs", flags, c"size=1m,mode=777").unwrap();
    add(scene, &image(""), "small");
    let large = TestImage::new([Layer::new().file("large", vec![7; 5 << 20])]);
    for image in [large.clone().compressed(gzip), large] {
        scene
            .run(&["image", "pull", &image.write_layout(scene, "large")])
            .assert_refused(125, "no space left");
    }
    let (filler, source) = (scene.path("../home/.local/filler"), image("other").write_layout(scene, "other"));
    fs::write(&filler, vec![1; 1 << 20]).unwrap_err();
    // Each block that is freed lets the import get one write further.
    let filler = fs::File::options().write(true).open(filler).unwrap();
    loop {
        let outcome = scene.run(&["image", "tag", &source, "other"]);
        if outcome.status == Some(0) {
            break;
        }
        outcome.assert_refused(125, "no space left");
        filler.set_len(filler.metadata().unwrap().len() - 4096).unwrap();
    }
    assert_eq!((listing(scene, &image("other").id()).len(), counts(scene)), (2, [2, 2, 3, 0]));
    fs::write(scene.path("../home/.local/rest"), vec![1; 1 << 20]).unwrap_err();
    command(scene, &["remove", "small", "other"]);
    assert_eq!(counts(scene), [0; 4]);
});

seccomp_test!(a_store_of_version_1_opens_and_a_newer_one_is_refused, |scene| {
    let data = scene.path("../home/.local/share");
    fs::create_dir_all(&data).unwrap();
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(&include_bytes!("store-1.tar.gz")[..]))
        .entries()
        .unwrap()
    {
        let mut entry = entry.unwrap();
        entry.unpack_in(&data).unwrap();
        lchown(data.join(entry.path().unwrap()), Some(scene.uid), Some(scene.gid)).unwrap();
    }
    let inspected: Value = serde_json::from_str(&command(scene, &["inspect", "fixture:1"])).unwrap();
    let id = inspected["id"].as_str().unwrap();
    assert_eq!(inspected["config"]["config"]["Cmd"], json!(["run"]));
    let old = listing(scene, id);
    assert_eq!(old[1], "d/f 100644 0:0 text");
    // A new index over the old layers must find the same contents.
    command(scene, &["save", "-o", "saved.tar", "fixture:1"]);
    let saved = members(&fs::read(scene.path("saved.tar")).unwrap());
    let ids = inspected["config"]["rootfs"]["diff_ids"].as_array().unwrap();
    let tars =
        ids.iter().map(|id| saved[&format!("blobs/{}", id.as_str().unwrap().replace(':', "/"))].clone());
    let longer = TestImage::of_tars(tars.chain([Layer::new().tar()]).collect());
    add(scene, &longer, "longer");
    assert!(listing(scene, &longer.id()) == old && count(scene, "layers") == ids.len() + 1);

    fs::remove_file(store(scene).join("version"))
        .and_then(|()| fs::write(store(scene).join("version"), "2\n"))
        .unwrap();
    run(&mut scene.cloison(&["image", "prune"]))
        .assert_refused(125, "it has version 2, and this cloison reads only version 1");
});
