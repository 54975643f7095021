// Prints a frame's descriptor, using only onnxruntime. Export the model with --image-size,
// so that the graph resizes frames.
//
//   ./example model.onnx frame.ppm

#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

struct Frame {
  int64_t height = 0, width = 0;
  std::vector<uint8_t> rgb;  // Row-major, three bytes per pixel.
};

// Replace this with your camera input. With OpenCV, use cv::cvtColor(bgr, rgb, cv::COLOR_BGR2RGB) and rgb.data.
Frame ReadPpm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  Frame frame;
  std::string magic;
  uint16_t width = 0, height = 0, max_value = 0;
  if (file >> magic >> width >> height >> max_value && magic == "P6" && max_value == 255) {
    frame = {height, width, std::vector<uint8_t>(size_t{3} * height * width)};
    file.ignore().read(reinterpret_cast<char*>(frame.rgb.data()), frame.rgb.size());
  }
  if (!file || frame.rgb.empty()) throw std::runtime_error(path + " is not a binary 8-bit PPM without comments");
  return frame;
}

std::vector<float> ComputeDescriptor(Ort::Session& session, Frame& frame) {
  const std::array<int64_t, 4> shape{1, frame.height, frame.width, 3};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto image = Ort::Value::CreateTensor(memory, frame.rgb.data(), frame.rgb.size(), shape.data(), shape.size());

  const char *input = "image", *output = "descriptor";
  const auto results = session.Run(Ort::RunOptions{}, &input, &image, 1, &output, 1);
  const float* values = results[0].GetTensorData<float>();
  return {values, values + results[0].GetTensorTypeAndShapeInfo().GetElementCount()};
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: example model.onnx frame.ppm");
  Ort::Env env;
  Ort::SessionOptions options;
  options.AddConfigEntry("session.force_spinning_stop", "1");  // Threads sleep between frames.
  Ort::Session session(env, std::filesystem::path(argv[1]).c_str(), options);

  Frame frame = ReadPpm(argv[2]);
  std::cout.precision(9);
  for (float value : ComputeDescriptor(session, frame)) std::cout << value << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
