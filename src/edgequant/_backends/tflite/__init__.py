"""TFLite files, for LiteRT, TFLite Micro and the vendor compilers that read them."""
