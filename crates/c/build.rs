//! Links the shared library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The number changes only when a program that was built against `abi.txt` would break.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libbrokerd.so.0");
    // Fork handlers and the destructors of thread-locals must outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
