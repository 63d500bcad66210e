"""`jitops export --cxx`: modules as one C++ library, with a header and a CMake package."""
