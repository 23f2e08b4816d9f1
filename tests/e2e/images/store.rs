//! The store, through `cloison image`.

use super::layout::{Layer, TestImage, gzip, zstd};
use crate::harness::Scene;

seccomp_test!(layers_are_imported_in_each_compression, |scene| {
    for (name, compress) in [("plain", <[u8]>::to_vec as fn(&[u8]) -> _), ("gzip", gzip), ("zstd", zstd)] {
        let image = TestImage::new([Layer::new().file("a/b", name), Layer::new().file(name, "")]);
        let source = image.clone().compressed(compress).write_layout(scene, name);
        assert_eq!(scene.run(&["image", "pull", &source]).output(), image.id());
    }
    assert_eq!(scene.run(&["image", "list", "-q"]).output().lines().count(), 3);
});
