# A Rust workspace of small crates, built and tested.
printf '[workspace]\nmembers = ["crates/*"]\n' >Cargo.toml
for i in 1 2 3 4 5 6; do
  mkdir -p "crates/c$i/src"
  printf '[package]\nname = "c%s"\nversion = "0.1.0"\nedition = "2021"\n' "$i" >"crates/c$i/Cargo.toml"
  for j in $(seq 20); do
    echo "pub fn f$j(text: &str) -> usize { text.split(' ').collect::<std::collections::BTreeSet<_>>().len() + $j }"
    echo "#[test] fn t$j() { assert_eq!(f$j(\"a b a\"), 2 + $j); }"
  done >"crates/c$i/src/lib.rs"
done
cargo build --quiet --offline
cargo test --quiet --offline --lib | grep -c '20 passed'
