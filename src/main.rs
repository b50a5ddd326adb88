/// It keeps freed batches for reuse, in huge pages. Under glibc's allocator, copying them is a fifth slower.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    abreast::cli::main()
}
