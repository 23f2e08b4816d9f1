//! What layers add up to, and the layers that are refused.

use super::layout::{Entry, Layer, MTIME, TestImage, gzip, zstd};
use super::stored::{count, listing, tree};
use crate::harness::{Outcome, Scene, run};
use serde_json::json;
use tar::EntryType;

fn pull(scene: &Scene, image: &TestImage) -> Outcome {
    let source = image.write_layout(scene, "../layout");
    run(scene.cloison(&["image", "pull", &source]).env("CLOISON_MAX_EXPANSION_MIB", "1"))
}

fn import(scene: &Scene, layers: impl IntoIterator<Item = Layer>) -> String {
    pull(scene, &TestImage::new(layers)).output()
}

fn paths(scene: &Scene, layers: impl IntoIterator<Item = Layer>) -> String {
    Vec::from_iter(tree(scene, &import(scene, layers)).into_keys().skip(1)).join(" ")
}

seccomp_test!(owners_modes_times_and_attributes_are_kept, |scene| {
    let capability = b"\x01\0\0\x02\n\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    let ping = Entry::file("ping", "p").xattr("security.capability", capability).xattr("user.empty", "");
    let layer = Layer::new()
        .with(Entry::directory("./").mode(0o700).owner(5, 5))
        .with(Entry::file("bin/su", "su").mode(0o4755).owner(0, 42).pax("mtime", "-1.25"))
        .with(Entry::directory("tmp/").mode(0o1777).owner(3_000_000_000, 7))
        .with(
            ping.xattr("com.apple.provenance", "x").xattr("trusted.overlay.opaque", "y").pax("uid", "70000"),
        )
        .with(Entry::symlink("/link", "../x").mode(0o600))
        .with(Entry::device(EntryType::Block, "sda", 8, 300))
        .with(Entry::new(EntryType::Fifo, "fifo", 0o600));
    let id = import(scene, [layer]);
    let expected = [
        "bin 40755 0:0",
        "bin/su 104755 0:42 su",
        "fifo 10600 0:0",
        "link 120777 0:0 ../x",
        "ping 100644 70000:0 p",
        "sda 60666 0:0",
        "tmp 41777 3000000000:7",
    ];
    assert_eq!(listing(scene, &id), expected);
    let files = tree(scene, &id);
    let time = |path: &str| (files[path].inode.mtime, files[path].inode.mtime_nsec);
    assert_eq!((time("bin/su"), time("tmp")), ((-2, 750_000_000), (MTIME as i64, 0)));
    let xattrs = [("security.capability".into(), capability.into()), ("user.empty".into(), Vec::new())];
    assert_eq!(files["ping"].xattrs, xattrs.into());
    assert_eq!((files[""].inode.mode, files["sda"].inode.union), (0o40755, libc::makedev(8, 300) as u32));
});

seccomp_test!(whiteouts_hide_only_lower_layers, |scene| {
    let base = || Layer::new().file("d/sub/old", "").file("d/old", "").file("f", "");
    assert_eq!(paths(scene, [base(), Layer::new().whiteout("d").whiteout("absent")]), "f");
    let opaque = Layer::new().file("d/sub/new", "").opaque("d").file("d/new", "");
    assert_eq!(paths(scene, [base(), opaque]), "d d/new d/sub d/sub/new f");
    let again = Layer::new().file("f", "").whiteout("f").file("d/new", "").whiteout("d");
    assert_eq!(paths(scene, [base(), again]), "d d/new f");
    assert_eq!(paths(scene, [base(), Layer::new().whiteout("d"), Layer::new().directory("d")]), "d f");
    let overlay = Layer::new().with(Entry::device(EntryType::Char, "d", 0, 0)).file(".wh..wh.plnk/1", "");
    assert_eq!(paths(scene, [base(), overlay.hard_link("g", ".wh..wh.plnk/1")]), "f g");
});

seccomp_test!(entries_replace_and_follow_as_under_docker, |scene| {
    let base = Layer::new().directory("usr/lib").symlink("lib", "usr/lib").file("f", "").file("d/old", "");
    let base = base.with(Entry::directory("tmp").mode(0o1777));
    let upper = Layer::new().file("lib/a", "a").file("f/b", "b").file("d", "d").file("tmp/c", "c");
    let upper = upper.symlink("up", "../../../usr").file("up/e", "e").file("/../../g", "g");
    let expected = [
        "d 100644 0:0 d",
        "f 40755 0:0",
        "f/b 100644 0:0 b",
        "g 100644 0:0 g",
        "lib 40755 0:0",
        "lib/a 100644 0:0 a",
        "tmp 41777 0:0",
        "tmp/c 100644 0:0 c",
        "up 120777 0:0 ../../../usr",
        "usr 40755 0:0",
        "usr/e 100644 0:0 e",
        "usr/lib 40755 0:0",
    ];
    assert_eq!(listing(scene, &import(scene, [base, upper])), expected);
});

seccomp_test!(hard_links_share_an_inode_across_layers, |scene| {
    let base = Layer::new().file("a", "old").hard_link("b", "a").hard_link("gone", "./a");
    let upper = Layer::new().hard_link("c", "b").file("a", "new").whiteout("gone");
    let files = tree(scene, &import(scene, [base, upper]));
    assert_eq!((files["b"].nid, files["b"].inode.nlink), (files["c"].nid, 2));
    assert_eq!((&files["a"].data[..], &files["c"].data[..]), (&b"new"[..], &b"old"[..]));
});

seccomp_test!(large_directories_files_and_names_are_whole, |scene| {
    let contents: Vec<u8> =
        (0..3_000_000u32).map(|at| if at / 600_000 == 2 { 0 } else { (at % 251) as u8 }).collect();
    let (deep, target) = (["directory"; 300].join("/"), "t".repeat(4095));
    let mut layer = Layer::new().file(&deep, "deep").symlink("link", &target).file("large", &contents);
    layer = layer.with(Entry::directory("many").xattr("user.large", [7; 9000]));
    for number in 0..1000 {
        layer = layer.file(&format!("many/-{number}{}", "n".repeat(number % 250)), number.to_string());
    }
    let files = tree(scene, &import(scene, [layer]));
    assert!(files["large"].data == contents && files["link"].data == target.as_bytes());
    assert_eq!((&files[&deep].data[..], &files["many/-750"].data[..]), (&b"deep"[..], &b"750"[..]));
    assert_eq!((files.len(), files["many"].xattrs["user.large"].len()), (1304, 9000));
});

seccomp_test!(gnu_tars_sparse_files_have_their_holes, |scene| {
    let mut expected = vec![0; 500_000];
    (0..6).for_each(|at| expected[at * 70_000 + 512..][..2].copy_from_slice(format!("x{at}").as_bytes()));
    for tar in [
        &include_bytes!("../../fuzz/seeds/layer/sparse-gnu")[..],
        include_bytes!("../../fuzz/seeds/layer/sparse-pax"),
    ] {
        let files = tree(scene, &pull(scene, &TestImage::of_tars(vec![tar.into()])).output());
        assert!(files.len() == 2 && files["s"].data == expected);
    }
});

seccomp_test!(an_image_may_have_no_layers_or_the_same_twice, |scene| {
    assert_eq!(paths(scene, []), "");
    let (added, removed) = (Layer::new().file("a", "a"), Layer::new().whiteout("a"));
    assert_eq!(
        listing(scene, &import(scene, [added.clone(), removed, Layer::new(), added])),
        ["a 100644 0:0 a"]
    );
    assert_eq!(count(scene, "layers"), 3);
});

seccomp_test!(bad_entries_are_refused, |scene| {
    let one = |entry: Entry| Layer::new().with(entry);
    let sparse =
        |size: &str, map| one(Entry::file("s", "ab").pax("GNU.sparse.size", size).pax("GNU.sparse.map", map));
    let deep = ["d"; 1500].join("/");
    for (layer, cause) in [
        (Layer::new().file("a/../../x", ""), "the entry a/../../x of layer 1: it leads out of the root"),
        (Layer::new().hard_link("a", "../../etc/passwd"), "leads out of the root"),
        (Layer::new().hard_link("a", "/etc/passwd"), "its target /etc/passwd: it is not in the image"),
        (Layer::new().directory("d").hard_link("d/a", "d"), "it is a directory"),
        (Layer::new().symlink("a", "a").file("a/b", ""), "too many symbolic links"),
        (Layer::new().file("a", "").file("a/\x1b[2J", ""), "a/\\u{1b}[2J of layer 1: it is below a file"),
        (Layer::new().file(&"n".repeat(256), ""), "longer than 255 bytes"),
        (Layer::new().file(&"n/".repeat(2048), ""), "longer than 4095 bytes"),
        (Layer::new().symlink("l", &deep).file(&format!("l/{deep}"), ""), "more than 2048 directories deep"),
        (one(Entry::file("a", "").pax("path", "a\0b")), "a path has a NUL"),
        (one(Entry::file("a", "").pax("comment", vec![b'c'; 1 << 20])), "more than 1 MiB"),
        (one(Entry::file("a", "").xattr("user.a", vec![0; 1 << 16])), "64 KiB of extended attributes"),
        (one(Entry::file("a", "").pax("uid", "4294967296")), "out of range"),
        (one(Entry::file("a", "").pax("size", "99999")), "the tar is truncated"),
        (one(Entry::new(EntryType::new(b'M'), "a", 0)), "its type `M` is unknown"),
        (sparse("9999999999999", "0,2"), "larger than 256 GiB"),
        (sparse("9", "5,1,0,1"), "its sparse map is invalid"),
        (sparse("9000", "0,1,4096,1,9000,0"), "its sparse map is too long"),
    ] {
        pull(scene, &TestImage::new([layer])).assert_refused(125, cause);
    }
    assert_eq!([count(scene, "images"), count(scene, "indexes"), count(scene, "tmp")], [0; 3]);
});

seccomp_test!(damaged_and_foreign_images_are_refused, |scene| {
    let good = TestImage::new([Layer::new().file("a", [7; 5000])]);
    let with_layer = |layer: Vec<u8>| TestImage { layers: vec![layer], ..good.clone() };
    let with = |key: &str, value| {
        let mut image = good.clone();
        image.configuration[key] = value;
        image
    };
    let (packed, bomb) = (gzip(&good.layers[0]), TestImage::new([Layer::new().file("a", vec![1; 4 << 20])]));
    // A frame that asks for a window of 2 GiB.
    let wide = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 21 << 3, 9, 0, 0, 0];
    for (image, cause) in [
        (with_layer(Layer::new().tar()), "it is not the layer that the configuration names"),
        (with_layer(packed[..packed.len() - 12].into()), "cannot decompress it"),
        (with_layer(good.layers[0][..2000].into()), "the tar is truncated"),
        (with_layer(gzip(&b"text".repeat(100_000))), "it is not a tar"),
        (with_layer(b"\xfd7zXZ\0....".into()), "xz is not supported"),
        (with_layer(wide), "too much memory"),
        (bomb.compressed(zstd), "as a bomb does (CLOISON_MAX_EXPANSION_MIB"),
        (
            TestImage { layers: Vec::new(), ..good.clone() },
            "its manifest has 0 layers, and its configuration 1",
        ),
        (TestImage::new(vec![Layer::new(); 257]), "more than 256 layers"),
        (with("architecture", json!("arm64")), "it is for linux/arm64"),
        (with("config", json!({"Env": 3})), "its configuration is invalid"),
        (with("rootfs", json!({"type": "layers", "diff_ids": ["sha256:../../x"]})), "not a SHA-256 digest"),
        (with("comment", json!("c".repeat(4 << 20))), "larger than 4 MiB"),
    ] {
        pull(scene, &image).assert_refused(125, cause);
    }
    assert_eq!([count(scene, "images"), count(scene, "layers"), count(scene, "tmp")], [0; 3]);
});

seccomp_test!(many_small_bombs_count_as_one, |scene| {
    let layer = |number: u8| Layer::new().file("a", vec![number; 700_000]);
    pull(scene, &TestImage::new([layer(0)]).compressed(zstd)).output();
    pull(scene, &TestImage::new((1..=9).map(layer)).compressed(zstd)).assert_refused(125, "as a bomb does");
});
